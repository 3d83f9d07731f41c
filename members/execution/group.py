"""The members that share a device, and their state one member at a time."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from analysis.io.errors import InputError
from members.data.base import Inputs
from members.execution.modules import EnsembleModule, LoopedMembers, StackedMembers
from members.execution.sequential import FusibleSequential
from members.models.building import ModelBuilder, move
from members.models.weights import pack, unpack
from members.randomness import CPU
from members.specs import MemberSpec

_STEP_STRIDE = 0x9E3779B97F4A7C15
# Multiplications per forward pass below which threads wait for each other more than they work.
_LIGHT_WORK = 10_000_000


class MemberGroup:
    def __init__(
        self,
        specs: Sequence[MemberSpec],
        builder: ModelBuilder,
        example: Inputs,
        device: torch.device = CPU,
        mixed_precision: bool = False,
        compiled: bool = False,
    ) -> None:
        self.specs = specs
        self._device, self._mixed_precision = device, mixed_precision
        self._cohorts: list[tuple[EnsembleModule, list[int]]] = []
        for recipe, run in itertools.groupby(specs, key=lambda spec: spec.recipe):
            alike = list(run)
            modules = [
                move(builder.build(recipe, spec.init_seed, example), device) for spec in alike
            ]
            kind = StackedMembers if recipe.fuse else LoopedMembers
            cohort = kind(modules, recipe, builder.info, compiled)
            self._cohorts.append((cohort, [spec.stream_seed for spec in alike]))
        self._places = [(c, k) for c, _ in self._cohorts for k in range(len(c.modules))]
        self.modules = [cohort.modules[k] for cohort, k in self._places]
        self._best: list[dict[str, Tensor]] = [{} for _ in specs]
        self._training = True

    def is_light(self, batch_size: int) -> bool:
        """Whether these are dense networks so small that one thread runs them fastest."""
        stacks = [FusibleSequential.of(cohort.modules[0]) for cohort, _ in self._cohorts]
        weights = sum(p.numel() for module in self.modules for p in module.parameters())
        return all(s and not s.spatial for s in stacks) and weights * batch_size < _LIGHT_WORK

    def forward(self, inputs: Inputs, step: int | None) -> Tensor:
        """[m, n, outputs] raw outputs: in training mode at a step, in evaluation mode at None."""
        training = step is not None
        if training != self._training:
            self._training = training
            for cohort, _ in self._cohorts:
                cohort.set_training(training)
        if self._mixed_precision and training:
            with torch.autocast(self._device.type, torch.bfloat16):
                return self._forward(inputs, step or 0)
        return self._forward(inputs, step or 0)

    def _forward(self, inputs: Inputs, step: int) -> Tensor:
        offset = step * _STEP_STRIDE
        outputs = [
            cohort.forward(inputs, [(seed + offset) % 2**63 for seed in seeds])
            for cohort, seeds in self._cohorts
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def step(self, rate_factor: float) -> None:
        for cohort, _ in self._cohorts:
            cohort.step(rate_factor)

    def keep_as_best(self) -> None:
        self._best = [
            {name: tensor.clone() for name, tensor in module.state_dict().items()}
            for module in self.modules
        ]

    def return_to_best(self) -> None:
        for module, best in zip(self.modules, self._best, strict=True):
            module.load_state_dict(best)

    def squared_norm(self, member: int) -> float:
        parameters = self.modules[member].parameters()
        return sum(float(p.detach().double().square().sum()) for p in parameters)

    def save_state(self, member: int) -> bytes:
        """Weights, optimiser and best weights. Random streams follow from the step alone."""
        cohort, k = self._places[member]
        parts = {
            "model": cohort.modules[k].state_dict(),
            "optimizer": cohort.optimizer_state(k),
            "best": self._best[member],
        }
        return pack({f"{part}/{n}": t for part, own in parts.items() for n, t in own.items()})

    def load_state(self, member: int, packed: bytes) -> None:
        parts: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "best": {}}
        for key, tensor in unpack(packed).items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        cohort, k = self._places[member]
        try:
            cohort.modules[k].load_state_dict(parts["model"])
            for name, view in cohort.optimizer_state(k).items():
                view.copy_(parts["optimizer"][name])
        except (RuntimeError, KeyError) as error:
            raise InputError(
                f"Cannot resume: the checkpoint does not fit {self.specs[member].name}. Has its "
                f"code changed? {' '.join(str(error).split())[:200]}"
            ) from None
        self._best[member] = parts["best"]
