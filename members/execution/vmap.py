"""Runs the stacked weights of many members as one computation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from members.data.base import Inputs
from members.execution.dropout import DrawMasks
from members.execution.sequential import FusibleSequential
from members.models.calling import call_model, input_dtype, private_copy, with_both_logits
from members.task import Task

Forward = Callable[[Inputs, DrawMasks], Tensor]


def batched_forward(
    template: nn.Module, stacked: dict[str, Tensor], count: int, task: Task
) -> Forward:
    """A function from one batch to [count, n, width], in the mode that `template` is in.

    Tensors that `stacked` lacks are the same for all members, and are taken from `template`.
    """
    mapped = _mapped_forward(template, stacked, count, task)
    stack = FusibleSequential.of(template)
    if stack is None:
        return mapped
    shared = {name: t.expand(count, *t.shape) for name, t in template.state_dict().items()}
    direct, dtype = stack.over(shared | stacked, count), input_dtype(template)

    def forward(inputs: Inputs, draw: DrawMasks) -> Tensor:
        if isinstance(inputs, Tensor) and stack.takes(inputs):
            return with_both_logits(direct(inputs.to(dtype), draw), task)
        return mapped(inputs, draw)

    return forward


def _mapped_forward(
    template: nn.Module, stacked: dict[str, Tensor], count: int, task: Task
) -> Forward:
    positions = torch.arange(count, device=next(iter(stacked.values())).device)
    dtype = input_dtype(template)

    def forward(inputs: Inputs, draw: DrawMasks) -> Tensor:
        def member(tensors: dict[str, Tensor], position: Tensor) -> Tensor:
            def model(*args: Any, **kwargs: Any) -> Any:
                return torch.func.functional_call(template, tensors, args, kwargs)

            with _OwnDropout(draw, position):
                return call_model(model, private_copy(inputs, dtype), task)

        # Only dropout is made each member's own; a model with other randomness stays unfused.
        outputs: Tensor = torch.vmap(member, randomness="same")(stacked, positions)
        return outputs

    return forward


class _OwnDropout(TorchFunctionMode):
    """Under vmap, hands each member its own mask."""

    def __init__(self, draw: DrawMasks, position: Tensor) -> None:
        super().__init__()
        self._draw, self._position = draw, position

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.dropout:
            return self._dropout(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _dropout(
        self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or not p:
            return x
        mask = self._draw(x.shape, p, x).index_select(0, self._position[None])[0]
        return x.mul_(mask) if inplace else x * mask
