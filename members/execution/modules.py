"""Members of one kind on one device: run one after another, or as one batched computation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from members.data.batches import Batch
from members.execution.dropout import DrawMasks, DropoutMasks, MaskWindows, Rates
from members.execution.optimizer import Optimizer
from members.execution.vmap import batched_forward
from members.models.building import use_channels_last
from members.models.calling import call_model, input_dtype, private_copy
from members.models.tabular import TabularMember
from members.randomness import seed_globals
from members.references import is_reference
from members.specs import MemberConfig
from members.task import Task

_STEP_STRIDE = 0x9E3779B97F4A7C15


class EnsembleModule(ABC):
    """Whichever way it runs, `modules` always hold each member's current weights.

    Attributes:
        shared: The frozen tensors that are equal in all members, and so held once, by name.
    """

    optimizer: Optimizer

    def __init__(
        self, modules: Iterable[nn.Module], seeds: Sequence[int], config: MemberConfig
    ) -> None:
        self.modules: list[nn.Module] = []
        self.shared: dict[str, Tensor] = {}
        for module in modules:  # One at a time, so that M copies of a backbone never exist.
            if config.channels_last:
                use_channels_last(module)
            own = _frozen_tensors(module)
            candidates = self.shared if self.modules else own
            self.shared = {n: t for n, t in candidates.items() if n in own and t.equal(own[n])}
            for name, tensor in self.shared.items():
                own[name].data = tensor.data
            self.modules.append(module)
        self._frozen = [part for own in self.modules for part in own.modules() if not part.training]
        self.config, self.seeds, self._training = config, seeds, True
        self._switched = self.modules

    def forward(self, batch: Batch) -> Tensor:
        """[m, n, width] raw outputs, in training mode if the batch has a step."""
        self.set_training(batch.step is not None)
        return self._forward(batch)

    def set_training(self, training: bool) -> None:
        """In evaluation mode, the modules hold the moving average of their weights, if any."""
        if training != self._training:
            self._training = training
            self.optimizer.swap_average()
            for module in self._switched:
                module.train(training)
            for part in self._frozen:
                part.training = False

    def step(self, step: int, lr_factor: float) -> None:
        if self.optimizer.spec.clip is not None:
            self._clip(self.optimizer.spec.clip)
        self.optimizer.step(step, lr_factor)

    @abstractmethod
    def optimizer_state(self, member: int) -> dict[str, Tensor]:
        """Views of one member's part of it, named alike however the members run."""

    @abstractmethod
    def _forward(self, batch: Batch) -> Tensor:
        """Each member draws its random numbers from its seed and the step."""

    @abstractmethod
    def _clip(self, limit: float) -> None:
        """Scales each member's gradient to a norm of at most `limit`."""


class LoopedMembers(EnsembleModule):
    def __init__(
        self, modules: Iterable[nn.Module], seeds: Sequence[int], config: MemberConfig, task: Task
    ) -> None:
        super().__init__(modules, seeds, config)
        self._task, self._dtype = task, input_dtype(self.modules[0])
        self._trained = [_trainable(module) for module in self.modules]
        self._device = next(self.modules[0].parameters()).device
        self._calls = [_compiled(module) if config.compile else module for module in self.modules]
        self.optimizer = Optimizer(
            config.optimizer, [named for own in self._trained for named in own.items()]
        )

    def step(self, step: int, lr_factor: float) -> None:
        for parameter in self.optimizer.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        super().step(step, lr_factor)

    def optimizer_state(self, member: int) -> dict[str, Tensor]:
        first = sum(map(len, self._trained[:member]))
        return {
            f"{slot}/{name}": tensors[first + k]
            for slot, tensors in self.optimizer.state.items()
            for k, name in enumerate(self._trained[member])
        }

    def _forward(self, batch: Batch) -> Tensor:
        outputs = []
        for call, seed in zip(self._calls, _step_seeds(self.seeds, batch), strict=True):
            seed_globals(seed, self._device)
            inputs = private_copy(batch.inputs, self._dtype, self.config.channels_last)
            outputs.append(call_model(call, inputs, self._task))
        return torch.stack(outputs)

    def _clip(self, limit: float) -> None:
        for own in self._trained:
            nn.utils.clip_grad_norm_(own.values(), limit)


class StackedMembers(EnsembleModule):
    """Each tensor is stacked over members, and the modules' own tensors become views of it."""

    def __init__(
        self, modules: Iterable[nn.Module], seeds: Sequence[int], config: MemberConfig, task: Task
    ) -> None:
        super().__init__(modules, seeds, config)
        self._task = task
        self._own = [dict(m.named_parameters()) | dict(m.named_buffers()) for m in self.modules]
        self._stacked: dict[str, Tensor] = {}
        for name, first in self._own[0].items():
            if name not in self.shared:
                stacked = torch.stack([tensors[name].detach() for tensors in self._own])
                self._stacked[name] = stacked.requires_grad_(first.requires_grad)
                self.store_in(name, stacked.detach())
        self._names = list(_trainable(self.modules[0]))
        self.optimizer = Optimizer(
            config.optimizer, [(name, self._stacked[name]) for name in self._names]
        )
        self._call = self.forward_over(self._stacked, seeds)
        if not is_reference(config.model):
            # Only the first one runs, and only a user's `train` method may change weights.
            self._switched = self.modules[:1]

    def tensors(self) -> dict[str, Tensor]:
        """Each of a member's tensors as [m, ...], the shared ones too."""
        count = len(self.modules)
        return {
            name: own.expand(count, *own.shape) if name in self.shared else self._stacked[name]
            for name, own in self._own[0].items()
        }

    def store_in(self, name: str, memory: Tensor) -> None:
        """Makes this tensor of the stack and of each module a view of [m, ...] equal values."""
        self._stacked[name].data = memory
        for tensors, view in zip(self._own, memory, strict=True):
            tensors[name].data = view

    def forward_over(
        self, stacked: dict[str, Tensor], seeds: Sequence[int], rates: Rates = None
    ) -> Callable[[Batch], Tensor]:
        """Runs any stack of such members, in the mode that this one is in."""
        compiles, on_cpu = self.config.compile, self.optimizer.parameters[0].is_cpu
        call = batched_forward(self.modules[0], stacked, len(seeds), self._task)
        call = _compiled(call) if compiles else call
        windows = MaskWindows(seeds, rates)

        def forward(batch: Batch) -> Tensor:
            draw: DrawMasks
            if on_cpu:
                draw = DropoutMasks(_step_seeds(seeds, batch), rates).draw
            else:  # On a GPU, each member's own draw would be an operation of its own.
                draw = windows.at(batch.step or 0)
            return call(batch.inputs, torch.compiler.disable(draw) if compiles else draw)

        return forward

    def optimizer_state(self, member: int) -> dict[str, Tensor]:
        return {
            f"{slot}/{name}": tensor if slot == "step" else tensor[member]
            for slot, tensors in self.optimizer.state.items()
            for name, tensor in zip(self._names, tensors, strict=True)
        }

    def _forward(self, batch: Batch) -> Tensor:
        return self._call(batch)

    def _clip(self, limit: float) -> None:
        clip_stacked(self.optimizer.parameters, limit)


class TabularMembers(StackedMembers):
    """Stacked by the model's own code, with dropout masks that take no time to draw."""

    def forward_over(
        self, stacked: dict[str, Tensor], seeds: Sequence[int], rates: Rates = None
    ) -> Callable[[Batch], Tensor]:
        model, windows = self.modules[0], MaskWindows(seeds, rates)
        assert isinstance(model, TabularMember)
        call = _compiled(model.run_stacked) if self.config.compile else model.run_stacked

        def forward(batch: Batch) -> Tensor:
            x, masks = batch.inputs, []
            assert isinstance(x, Tensor)
            if batch.step is not None and model.dropout:
                draw = windows.at(batch.step)
                masks = [draw((model.width, len(x)), model.dropout, x) for _ in range(model.depth)]
            return call(stacked, x.to(model.center.dtype), masks)

        return forward


def clip_stacked(parameters: Sequence[Tensor], limit: float) -> None:
    """Scales each member's part of the [m, ...] gradients to a norm of at most `limit`."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
    factors = (limit / (norms + 1e-6)).clamp_(max=1)
    for gradient in gradients:
        gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))


def _step_seeds(seeds: Sequence[int], batch: Batch) -> Iterator[int]:
    offset = (batch.step or 0) * _STEP_STRIDE
    return ((seed + offset) % 2**63 for seed in seeds)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For training only: evaluation's other shapes and mode would each be compiled anew."""
    # With the compiler's own random numbers, dropout would draw other masks.
    fast = torch.compile(function, options={"fallback_random": True})
    return lambda *args, **kwargs: (fast if torch.is_grad_enabled() else function)(*args, **kwargs)


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def _frozen_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those of the parts that stay in evaluation mode, which no step changes."""
    return {
        name: tensor
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if not (tensor.requires_grad or module.get_submodule(name.rpartition(".")[0]).training)
    }
