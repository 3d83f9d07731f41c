"""Calls any member's module the same way, and finds the logits in what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from analysis.io.errors import InputError
from members.data.base import Inputs
from members.data.batches import join_inputs, map_inputs
from members.task import Task


def call_model(model: Callable[..., Any], inputs: Inputs, task: Task) -> Tensor:
    """[n, width] logits or predictions."""
    rows = _parts(inputs)[0].shape[0]  # Unlike len, this leaves it open for export.
    if rows == 1 and not torch.is_grad_enabled():
        # A model's `.squeeze()` would drop the batch axis.
        return call_model(model, join_inputs([inputs, inputs]), task)[:1]
    if isinstance(inputs, Tensor):
        returned = model(inputs)
    else:
        returned = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    raw = _find_output(returned, rows, task).reshape(rows, -1)
    return with_both_logits(raw, task)


def with_both_logits(raw: Tensor, task: Task) -> Tensor:
    """[..., width]: a binary classifier's one logit is that of the second class."""
    if raw.shape[-1] == task.width:
        return raw
    return torch.cat([torch.zeros_like(raw), raw], dim=-1)


def private_copy(inputs: Inputs, dtype: torch.dtype, channels_last: bool = False) -> Inputs:
    """A batch in a model's precision, which it may change in place without harm to the others."""

    def copy_part(part: Tensor) -> Tensor:
        last = channels_last and part.ndim == 4
        layout = torch.channels_last if last else torch.contiguous_format
        wanted = dtype if part.is_floating_point() else part.dtype
        return part.to(wanted, copy=True, memory_format=layout)

    return map_inputs(copy_part, inputs)


def input_dtype(module: nn.Module) -> torch.dtype:
    """That of the module's first floating-point parameter."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def run_module(module: nn.Module, inputs: Inputs, task: Task) -> Tensor:
    """[n, width] for one module outside training."""
    return call_model(module, private_copy(inputs, input_dtype(module)), task)


def _parts(inputs: Inputs) -> tuple[Tensor, ...]:
    if isinstance(inputs, Tensor):
        return (inputs,)
    return tuple(inputs.values()) if isinstance(inputs, dict) else inputs


def _find_output(returned: Any, rows: int, task: Task) -> Tensor:
    """What is called `logits`, or else the one tensor that has the right shape."""
    if isinstance(returned, Mapping):
        returned = returned["logits"] if "logits" in returned else list(returned.values())
    returned = getattr(returned, "logits", returned)
    parts = returned if isinstance(returned, tuple | list) else [returned]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if not tensors:
        raise InputError(f"The model returned a {type(returned).__name__} that holds no tensor.")
    for width in (task.width, 1) if task.takes_one_logit else (task.width,):
        shapes = [(rows, width), tuple(n for n in (rows, width) if n != 1)]
        shapes += [(rows,)] if width == 1 else []
        fitting = [tensor for tensor in tensors if tensor.shape in shapes]
        if len(fitting) > 1:
            raise InputError(
                f"The model returned {len(fitting)} tensors that could be its output. Return that "
                "one alone, or in a dict under the key 'logits'."
            )
        if fitting:
            return fitting[0]
    found = " and ".join(str(list(tensor.shape)) for tensor in tensors)
    raise InputError(
        f"The model returned shape {found} for {rows} examples, but the data needs "
        f"[batch, {task.width}]: one logit per class or label, or one value per target."
    )
