"""One worker's members and the training step, the same in this process and on Ray."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from members.data.base import Inputs
from members.execution.group import MemberGroup
from members.models.weights import pack
from members.randomness import preserved_globals
from orchestrator.training.exchange import Exchange
from orchestrator.training.spec import TrainingSpec

# Evaluation keeps no activations, so it affords larger batches than training. Large networks on a
# CPU keep the training size, whose memory is already mapped and partly cached.
_EVALUATION_BATCHES = 4


@dataclass
class StepResults:
    """What some steps of training left behind."""

    scores: np.ndarray
    data_seconds: float
    exchange_seconds: float
    seconds: float


class Worker:
    """Holds members rank, rank + workers, and so on. `k` counts within those."""

    def __init__(
        self,
        job: TrainingSpec,
        rank: int,
        workers: int,
        device: torch.device,
        exchange: Exchange | None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self._job, self._device, self._exchange, self._heartbeat = job, device, exchange, heartbeat
        self._splits = {name: split.to(device) for name, split in job.splits.items()}
        info, settings = job.builder.info, job.schedule.settings
        targets = job.splits["train"].targets
        if info.task == "regression":
            targets = ((targets - info.target_mean) / info.target_scale).astype(np.float32)
        self._targets = targets
        self._class_weights = job.class_weights
        self._group = MemberGroup(
            job.specs[rank::workers],
            job.builder,
            self._splits["train"].inputs(np.arange(2)),
            device,
            mixed_precision=settings.precision == "bfloat16",
            compiled=settings.compile,
        )
        is_light = self._group.is_light(settings.batch_size)
        if is_light:
            torch.set_num_threads(1)
        batches = _EVALUATION_BATCHES if is_light or device.type != "cpu" else 1
        self._evaluation_size = batches * settings.batch_size

    def train(self, start: int, stop: int) -> StepResults:
        """Runs steps start to stop - 1. Nothing in here reads a value back from the device."""
        group, objective, exchange = self._group, self._job.objective, self._exchange
        kept, exchange_seconds = [], 0.0
        began = perf_counter()
        with preserved_globals(self._device), torch.enable_grad():
            following = self._batch(start)
            data_seconds = perf_counter() - began
            for step in range(start, stop):
                inputs, targets, weights = following
                outputs = objective.outputs(group.forward(inputs, step))
                scores = objective.scores(outputs, targets)
                kept.append(scores.detach())

                sending = perf_counter()
                if exchange is not None:
                    exchange.send(kept[-1])
                sent = perf_counter()
                if step + 1 < stop:
                    following = self._batch(step + 1)
                prepared = perf_counter()
                gradient = None if exchange is None else exchange.receive()
                exchange_seconds += (sent - sending) + (perf_counter() - prepared)
                data_seconds += prepared - sent

                objective.backward(outputs, scores, targets, gradient, weights)
                group.step(self._job.schedule.rate_factor(step))
                self._heartbeat()
        all_scores = torch.cat(kept, dim=1).cpu().numpy()
        return StepResults(all_scores, data_seconds, exchange_seconds, perf_counter() - began)

    def predict(self, split: str, start: int, stop: int) -> np.ndarray:
        """[m, stop - start, C] log-probabilities, or predictions in standardised units."""
        with preserved_globals(self._device), torch.no_grad():
            return torch.cat(list(self._evaluate(split, start, stop)), dim=1).cpu().numpy()

    def keep_as_best(self) -> None:
        self._group.keep_as_best()

    def return_to_best(self) -> None:
        self._group.return_to_best()

    def save_state(self, k: int) -> bytes:
        return self._group.save_state(k)

    def load_state(self, k: int, packed: bytes) -> None:
        self._group.load_state(k, packed)

    def export(self, k: int) -> tuple[bytes, float]:
        """A member's weights and their squared norm."""
        return pack(self._group.modules[k].state_dict()), self._group.squared_norm(k)

    def _batch(self, step: int) -> tuple[Inputs, Tensor, Tensor | None]:
        schedule = self._job.schedule
        indices = schedule.batch(step)
        inputs = self._splits["train"].inputs(indices, schedule.augmentation_seed(step))
        targets = self._targets[indices]
        if self._class_weights is None:
            return inputs, self._on_device(targets), None
        weights = self._class_weights[targets].astype(np.float32)
        return inputs, self._on_device(targets), self._on_device(weights)

    def _on_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _evaluate(self, split: str, start: int, stop: int) -> Iterator[Tensor]:
        size = self._evaluation_size
        for first in range(start, stop, size):
            inputs = self._splits[split].inputs(np.arange(first, min(first + size, stop)))
            yield self._job.objective.outputs(self._group.forward(inputs, None))
            self._heartbeat()
