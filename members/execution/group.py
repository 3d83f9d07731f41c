"""The members that share a device, and their state one member at a time."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Protocol

import torch
from torch import Tensor

from analysis.io.errors import InputError
from members.backbones.lora import one_batch
from members.data.base import Inputs
from members.data.batches import Batch
from members.execution.choosing import settle_fusing
from members.execution.modules import EnsembleModule, LoopedMembers, StackedMembers, TabularMembers
from members.execution.sequential import FusibleSequential
from members.models.building import ModelBuilder, move
from members.models.weights import MEMBER, pack, unpack
from members.randomness import CPU
from members.specs import MemberConfig, MemberSpec

# Multiplications per forward pass below which threads wait for each other more than they work.
_LIGHT_WORK = 10_000_000


class Computation(Protocol):
    """Members that run and step together."""

    config: MemberConfig

    def forward(self, batch: Batch) -> Tensor: ...

    def step(self, step: int, lr_factor: float) -> None: ...


class MemberGroup:
    """An EnsembleModule for each kind of member. `member` counts within this group."""

    ensembles = 1
    """How many ensembles the members belong to."""

    def __init__(
        self,
        specs: Sequence[MemberSpec],
        builder: ModelBuilder,
        example: Inputs,
        device: torch.device = CPU,
        mixed_precision: bool = False,
    ) -> None:
        if device.type == "cuda":
            specs = settle_fusing(specs, builder, example, device, mixed_precision)
        self.specs, self.device, self.mixed_precision = specs, device, mixed_precision
        self.kinds: list[EnsembleModule] = []
        for (config, _), run in itertools.groupby(specs, key=_computation):
            alike = list(run)
            modules = (move(builder.build_member(s, example), device) for s in alike)
            usual = StackedMembers if config.fuse else LoopedMembers
            execution = TabularMembers if config.model == "tabular" else usual
            seeds = [spec.stream_seed for spec in alike]
            self.kinds.append(execution(modules, seeds, config, builder.task))
        self._computations: Sequence[Computation] = self.kinds
        self._shares_blocks = sum(spec.config.finetune == "lora" for spec in specs) > 1
        self._places = [(kind, k) for kind in self.kinds for k in range(len(kind.modules))]
        self.modules = [kind.modules[k] for kind, k in self._places]
        self._best: list[dict[str, Tensor]] = [{} for _ in specs]

    def is_light(self, batch_size: int) -> bool:
        """Whether these are dense networks so small that one thread runs them fastest."""
        if all(isinstance(kind, TabularMembers) for kind in self.kinds):
            largest = max(sum(p.numel() for p in k.optimizer.parameters) for k in self.kinds)
            return largest * batch_size < 10 * _LIGHT_WORK
        layers = [FusibleSequential.of(kind.modules[0]) for kind in self.kinds]
        weights = sum(p.numel() for module in self.modules for p in module.parameters())
        return all(s and not s.spatial for s in layers) and weights * batch_size < _LIGHT_WORK

    def forward(self, batch: Batch, fold: int | None = None) -> Tensor:
        """[m, n, width] raw outputs of all members, or of those that hold out `fold`."""
        kinds = [kind for kind in self._computations if fold in (None, kind.config.fold)]
        with one_batch() if self._shares_blocks else nullcontext():
            if self.mixed_precision and batch.step is not None:
                with torch.autocast(self.device.type, torch.bfloat16):
                    outputs = [kind.forward(batch) for kind in kinds]
            else:
                outputs = [kind.forward(batch) for kind in kinds]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def sum_by_ensemble(self, values: Tensor, fold: int) -> Tensor:
        """[ensembles, ...] from [m, ...] values of the members that hold out `fold`."""
        return values.sum(0, keepdim=True)

    def parameters(self) -> list[Tensor]:
        """Those that train."""
        return [parameter for kind in self.kinds for parameter in kind.optimizer.parameters]

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self.modules for buffer in module.buffers()]

    def step(self, step: int, lr_factor: float) -> None:
        for kind in self._computations:
            kind.step(step, lr_factor)

    def set_training(self, training: bool) -> None:
        for kind in self.kinds:
            kind.set_training(training)

    def keep_as_best(self) -> None:
        self.set_training(False)
        self._best = [
            {name: tensor.clone() for name, tensor in module.state_dict().items()}
            for module in self.modules
        ]

    def return_to_best(self) -> None:
        self.set_training(False)
        for module, best in zip(self.modules, self._best, strict=True):
            module.load_state_dict(best)

    def export(self, member: int) -> tuple[bytes, float]:
        """The weights that a member predicts with, and their squared norm."""
        self.set_training(False)
        module = self.modules[member]
        norm = sum(float(p.detach().double().square().sum()) for p in module.parameters())
        return pack(module.state_dict(), MEMBER), norm

    def save_state(self, member: int) -> bytes:
        """Weights, optimiser and best weights. Random streams follow from the step alone."""
        kind, k = self._places[member]
        kind.set_training(True)
        parts = {
            "model": kind.modules[k].state_dict(),
            "optimizer": kind.optimizer_state(k),
            "best": self._best[member],
        }
        return pack({f"{part}/{n}": t for part, own in parts.items() for n, t in own.items()})

    def load_state(self, member: int, packed: bytes) -> None:
        parts: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "best": {}}
        for key, tensor in unpack(packed).items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        kind, k = self._places[member]
        kind.set_training(True)
        try:
            kind.modules[k].load_state_dict(parts["model"])
            for name, view in kind.optimizer_state(k).items():
                view.copy_(parts["optimizer"][name])
        except (RuntimeError, KeyError) as error:
            raise InputError(
                f"Cannot resume: the checkpoint does not fit {self.specs[member].name}. Has its "
                f"code changed? {' '.join(str(error).split())[:200]}"
            ) from None
        self._best[member] = parts["best"]


def _computation(spec: MemberSpec) -> tuple[MemberConfig, int | None]:
    """Equal for members that run together. Unfused `tabular` members are stacks of one."""
    alone = spec.config.model == "tabular" and not spec.config.fuse
    return spec.config, spec.index if alone else None
