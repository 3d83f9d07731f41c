"""Members of one kind on one device: run one after another, or as one batched computation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from members.data.base import DataInfo, Inputs
from members.execution.optimizer import Optimizer
from members.execution.vmap import batched_forward
from members.models.building import use_channels_last
from members.models.calling import call_model, input_dtype, private_copy
from members.randomness import DropoutMasks, seed_globals
from members.specs import MemberConfig


class EnsembleModule(ABC):
    """Whichever way it runs, `modules` always hold each member's current weights."""

    optimizer: Optimizer

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self._frozen = [part for own in modules for part in own.modules() if not part.training]

    @abstractmethod
    def forward(self, inputs: Inputs, seeds: Sequence[int]) -> Tensor:
        """[m, n, outputs] raw outputs; member k draws its random numbers from seeds[k]."""

    @abstractmethod
    def clip(self, limit: float) -> None:
        """Scales each member's gradient to a norm of at most `limit`."""

    @abstractmethod
    def optimizer_state(self, member: int) -> dict[str, Tensor]:
        """Views of one member's share, named alike in every kind of cohort."""

    def step(self, rate_factor: float) -> None:
        if self.optimizer.spec.clip is not None:
            self.clip(self.optimizer.spec.clip)
        self.optimizer.step(rate_factor)

    def set_training(self, training: bool) -> None:
        for module in self.modules:
            module.train(training)
        for part in self._frozen:
            part.training = False


class LoopedMembers(EnsembleModule):
    def __init__(
        self,
        modules: Sequence[nn.Module],
        recipe: MemberConfig,
        info: DataInfo,
        compiled: bool = False,
    ) -> None:
        super().__init__(modules)
        self._info, self._dtype = info, input_dtype(modules[0])
        self._channels_last = recipe.channels_last
        if recipe.channels_last:
            for module in modules:
                use_channels_last(module)
        self._trained = [_trainable(module) for module in modules]
        self._device = next(modules[0].parameters()).device
        self._calls = [_compiled(module) if compiled else module for module in modules]
        self.optimizer = Optimizer(
            recipe.optimizer, [p for own in self._trained for p in own.values()]
        )

    def forward(self, inputs: Inputs, seeds: Sequence[int]) -> Tensor:
        outputs = []
        for call, seed in zip(self._calls, seeds, strict=True):
            seed_globals(seed, self._device)
            own = private_copy(inputs, self._dtype, self._channels_last)
            outputs.append(call_model(call, own, self._info))
        return torch.stack(outputs)

    def step(self, rate_factor: float) -> None:
        for parameter in self.optimizer.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        super().step(rate_factor)

    def clip(self, limit: float) -> None:
        for own in self._trained:
            nn.utils.clip_grad_norm_(own.values(), limit)

    def optimizer_state(self, member: int) -> dict[str, Tensor]:
        first = sum(map(len, self._trained[:member]))
        return {
            f"{slot}/{name}": tensors[first + k]
            for slot, tensors in self.optimizer.state.items()
            for k, name in enumerate(self._trained[member])
        }


class StackedMembers(EnsembleModule):
    """Each tensor is stacked over members, and the modules' own tensors become views of it."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        recipe: MemberConfig,
        info: DataInfo,
        compiled: bool = False,
    ) -> None:
        super().__init__(modules)
        own = [dict(m.named_parameters()) | dict(m.named_buffers()) for m in modules]
        stacked = {}
        for name, first in own[0].items():
            stacked[name] = torch.stack([tensors[name].detach() for tensors in own])
            for tensors, view in zip(own, stacked[name], strict=True):
                tensors[name].data = view
            stacked[name].requires_grad_(first.requires_grad)
        self._names = list(_trainable(modules[0]))
        self.optimizer = Optimizer(recipe.optimizer, [stacked[name] for name in self._names])
        self._is_compiled = compiled
        forward = batched_forward(modules[0], stacked, len(modules), info)
        self._forward = _compiled(forward) if compiled else forward

    def forward(self, inputs: Inputs, seeds: Sequence[int]) -> Tensor:
        draw = DropoutMasks(seeds).draw
        if self._is_compiled:
            draw = torch.compiler.disable(draw)
        outputs: Tensor = self._forward(inputs, draw)
        return outputs

    def clip(self, limit: float) -> None:
        gradients = [p.grad for p in self.optimizer.parameters if p.grad is not None]
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
        factors = (limit / (norms + 1e-6)).clamp_(max=1)
        for gradient in gradients:
            gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    def optimizer_state(self, member: int) -> dict[str, Tensor]:
        return {
            f"{slot}/{name}": tensor if slot == "step" else tensor[member]
            for slot, tensors in self.optimizer.state.items()
            for name, tensor in zip(self._names, tensors, strict=True)
        }


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For training only: evaluation's other shapes and mode would each be compiled anew."""
    # With the compiler's own random numbers, dropout would draw other masks.
    fast = torch.compile(function, options={"fallback_random": True})
    return lambda *args, **kwargs: (fast if torch.is_grad_enabled() else function)(*args, **kwargs)


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}
