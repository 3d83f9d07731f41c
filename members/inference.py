"""Runs trained members on a batch. Tabular members of one shape run as one, in half the time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from analysis.io.table import Table
from members.data.base import Inputs
from members.ensemble import member_outputs
from members.models.tabular import TabularMember
from members.task import Task

# Activations of one layer in a pass. More than this fall out of a CPU's cache.
_VALUES_PER_PASS = 1 << 18


class Forward:
    """Like `member_outputs`, for members that are called many times."""

    def __init__(self, modules: Sequence[nn.Module], task: Task) -> None:
        self._modules, self._task = modules, task
        self._tabular = [each for each in modules if type(each) is TabularMember]
        self._tensors = [tensor for each in self._tabular for tensor in _tensors(each).values()]
        self._group()

    @torch.no_grad()
    def __call__(self, inputs: Inputs, table: Table | None = None) -> np.ndarray:
        if self._state() != self._stacked_state:
            self._group()
        if not self._stacks or not isinstance(inputs, Tensor):
            return member_outputs(self._modules, inputs, self._task, table)
        by_position: dict[int, np.ndarray] = {}
        for stack in self._stacks:
            outputs = self._task.outputs(stack(inputs)).cpu().numpy()
            own_units = self._task.outputs_in_own_units(outputs)
            by_position.update(zip(stack.positions, own_units, strict=True))
        others = [index for index in range(len(self._modules)) if index not in by_position]
        if others:
            modules = [self._modules[index] for index in others]
            by_position.update(
                zip(others, member_outputs(modules, inputs, self._task, table), strict=True)
            )
        return np.stack([by_position[index] for index in range(len(self._modules))])

    def _state(self) -> tuple[list[int], list[bool]]:
        """Users hold the modules, and may change their weights or hook into them."""
        versions = [tensor._version for tensor in self._tensors if not tensor.is_inference()]
        return versions, [_is_plain(each) for each in self._tabular]

    def _group(self) -> None:
        groups: list[dict[int, TabularMember]] = []
        for position, module in enumerate(self._modules):
            if type(module) is not TabularMember or not _is_plain(module):
                continue
            for group in groups:
                if _are_alike(next(iter(group.values())), module):
                    group[position] = module
                    break
            else:
                groups.append({position: module})
        self._stacks = [_Stack(group) for group in groups]
        self._stacked_state = self._state()


class _Stack:
    def __init__(self, members: dict[int, TabularMember]) -> None:
        self.positions = list(members)
        self._first = members[self.positions[0]]
        own = [_tensors(member) for member in members.values()]
        self._stacked = {name: torch.stack([t[name].detach() for t in own]) for name in own[0]}
        self._rows = max(64, _VALUES_PER_PASS // (len(members) * self._first.width))

    def __call__(self, inputs: Tensor) -> Tensor:
        """[m, n, width]"""
        inputs = inputs.to(self._first.center.dtype)
        parts = inputs.split(self._rows) if inputs.is_cpu else [inputs]
        return torch.cat([self._first.run_stacked(self._stacked, part, []) for part in parts], 1)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _is_plain(module: nn.Module) -> bool:
    return not (module.training or module._forward_hooks or module._forward_pre_hooks)


def _are_alike(first: TabularMember, second: TabularMember) -> bool:
    """Whether one can stand in for the other in `run_stacked`, which shares the scaling."""
    shapes = [
        {name: (tensor.shape, tensor.dtype) for name, tensor in _tensors(each).items()}
        for each in (first, second)
    ]
    return (
        shapes[0] == shapes[1]
        and first.codes == second.codes
        and all(
            torch.equal(first.get_buffer(name), second.get_buffer(name))
            for name in ("center", "spread", "numbers")
        )
    )
