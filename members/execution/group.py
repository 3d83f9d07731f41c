"""The members that share a device, and their state one member at a time."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from analysis.io.errors import InputError
from members.data.base import Inputs
from members.data.batches import Batch
from members.execution.modules import EnsembleModule, LoopedMembers, StackedMembers
from members.execution.sequential import FusibleSequential
from members.models.building import ModelBuilder, move
from members.models.weights import pack, unpack
from members.randomness import CPU
from members.specs import MemberSpec

# Multiplications per forward pass below which threads wait for each other more than they work.
_LIGHT_WORK = 10_000_000


class MemberGroup:
    """An EnsembleModule for each kind of member. `member` counts within this group."""

    def __init__(
        self,
        specs: Sequence[MemberSpec],
        builder: ModelBuilder,
        example: Inputs,
        device: torch.device = CPU,
        mixed_precision: bool = False,
    ) -> None:
        self.specs, self._device, self._mixed_precision = specs, device, mixed_precision
        self._kinds: list[EnsembleModule] = []
        for config, run in itertools.groupby(specs, key=lambda spec: spec.config):
            alike = list(run)
            modules = (move(builder.build(config, s.init_seed, example), device) for s in alike)
            execution = StackedMembers if config.fuse else LoopedMembers
            seeds = [spec.stream_seed for spec in alike]
            self._kinds.append(execution(modules, seeds, config, builder.task))
        self._places = [(kind, k) for kind in self._kinds for k in range(len(kind.modules))]
        self.modules = [kind.modules[k] for kind, k in self._places]
        self._best: list[dict[str, Tensor]] = [{} for _ in specs]

    def is_light(self, batch_size: int) -> bool:
        """Whether these are dense networks so small that one thread runs them fastest."""
        layers = [FusibleSequential.of(kind.modules[0]) for kind in self._kinds]
        weights = sum(p.numel() for module in self.modules for p in module.parameters())
        return all(s and not s.spatial for s in layers) and weights * batch_size < _LIGHT_WORK

    def forward(self, batch: Batch) -> Tensor:
        """[m, n, width] raw outputs."""
        if self._mixed_precision and batch.step is not None:
            with torch.autocast(self._device.type, torch.bfloat16):
                outputs = [kind.forward(batch) for kind in self._kinds]
        else:
            outputs = [kind.forward(batch) for kind in self._kinds]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def step(self, lr_factor: float) -> None:
        for kind in self._kinds:
            kind.step(lr_factor)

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
        kind, k = self._places[member]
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
