"""Which examples and which learning rate each step gets, as pure functions of the step."""

import math
from dataclasses import dataclass

import numpy as np

from members.seeds import derive_seed
from orchestrator.config.schema import TrainSettings


@dataclass
class Schedule:
    settings: TrainSettings
    examples: int
    seed: int

    def __post_init__(self) -> None:
        size = self.settings.batch_size
        # Batch norm cannot train on one row, so a lone last row joins the batch before.
        lone_row = self.examples % size == 1 and self.examples > 1
        self.steps_per_epoch = math.ceil(self.examples / size) - lone_row
        self.total_steps = self.steps_per_epoch * self.settings.epochs
        self._order: tuple[int, np.ndarray] | None = None

    def batch(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            # RandomState, because NumPy promises its stream across versions.
            shuffler = np.random.RandomState(derive_seed(self.seed, "order", epoch) % 2**32)
            self._order = epoch, shuffler.permutation(self.examples)
        size = self.settings.batch_size
        end = None if position == self.steps_per_epoch - 1 else (position + 1) * size
        return self._order[1][position * size : end]

    def augmentation_seed(self, step: int) -> int:
        return derive_seed(self.seed, "augment", step)

    def rate_factor(self, step: int) -> float:
        settings = self.settings
        warmup = round(settings.warmup_epochs * self.steps_per_epoch)
        if step < warmup:
            return (step + 1) / warmup
        if settings.schedule == "cosine":
            return (1 + math.cos(math.pi * (step - warmup) / (self.total_steps - warmup))) / 2
        if settings.schedule == "step":
            passed = sum(step >= round(share * self.total_steps) for share in settings.milestones)
            return settings.decay**passed
        return 1.0
