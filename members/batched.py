"""Runs the stacked weights of many members as one computation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from members.building import call_model, private_copy
from members.data.base import Inputs

DrawMasks = Callable[[Sequence[int], float, Tensor], Tensor]
Forward = Callable[[Inputs, DrawMasks], Tensor]

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity)


def batched_forward(
    template: nn.Module, stacked: dict[str, Tensor], count: int, width: int
) -> Forward:
    """A function from one batch to [count, n, width], in the mode that `template` is in."""
    mapped = _mapped_forward(template, stacked, count, width)
    if not is_dense(template):
        return mapped
    dense = _dense_forward(template, stacked, count)
    flattens = isinstance(next(_layers(template))[1], nn.Flatten)

    def forward(inputs: Inputs, draw: DrawMasks) -> Tensor:
        rows = isinstance(inputs, Tensor) and (flattens or inputs.ndim == 2)
        return (dense if rows else mapped)(inputs, draw)

    return forward


def is_dense(module: nn.Module) -> bool:
    """Whether it is a plain stack of the layers that `_dense_forward` knows."""
    layers = [layer for _, layer in _layers(module)]
    if layers and type(layers[0]) is nn.Flatten:
        layers = layers[1:]
    weighted = [layer for layer in layers if type(layer) in (nn.Linear, nn.BatchNorm1d)]
    return (
        bool(layers)
        and type(layers[0]) is nn.Linear
        and all(
            type(layer) in (nn.Linear, nn.Dropout, *_ELEMENTWISE)
            or (type(layer) is nn.BatchNorm1d and layer.track_running_stats and layer.momentum)
            for layer in layers
        )
        and len(list(module.parameters())) == sum(len(list(w.parameters())) for w in weighted)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    )


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for name, child in module._modules.items():
            assert child is not None
            yield from _layers(child, f"{prefix}{name}.")
    else:
        yield prefix, module


def _dense_forward(template: nn.Module, stacked: dict[str, Tensor], count: int) -> Forward:
    """Batched matrix products, several times cheaper per step than vmap.

    Activations are [members, features, examples]: then the first layer is one product for
    all members, and batch norm sees members' features as channels without a copy.
    """
    layers = [
        (layer, {name: stacked[prefix + name] for name in layer.state_dict()})
        for prefix, layer in _layers(template)
        if type(layer) is not nn.Flatten
    ]

    def forward(inputs: Any, draw: DrawMasks) -> Tensor:
        rows = len(inputs)
        x = inputs.reshape(rows, -1).T
        for layer, own in layers:
            if type(layer) is nn.Linear:
                weight, bias = own["weight"], own.get("bias")
                if x.ndim == 2:
                    weight = weight.flatten(0, 1)
                    x = weight @ x if bias is None else torch.addmm(bias.view(-1, 1), weight, x)
                    x = x.view(count, -1, rows)
                else:
                    x = weight @ x if bias is None else torch.baddbmm(bias[..., None], weight, x)
            elif type(layer) is nn.BatchNorm1d:
                x = _batch_norm(x, layer, own)
            elif type(layer) is nn.Dropout:
                if layer.training and layer.p:
                    x = x * draw((rows, x.shape[1]), layer.p, x).mT
            else:
                x = layer.forward(x)
        return x.mT

    return forward


def _batch_norm(x: Tensor, layer: nn.BatchNorm1d, own: dict[str, Tensor]) -> Tensor:
    if layer.training:
        own["num_batches_tracked"].add_(1)
    mean, variance, weight, bias = (
        own[name].view(-1) if name in own else None
        for name in ("running_mean", "running_var", "weight", "bias")
    )
    assert layer.momentum is not None
    channels = x.reshape(1, -1, x.shape[2])
    return F.batch_norm(
        channels, mean, variance, weight, bias, layer.training, layer.momentum, layer.eps
    ).view(x.shape)


def _mapped_forward(
    template: nn.Module, stacked: dict[str, Tensor], count: int, width: int
) -> Forward:
    positions = torch.arange(count, device=next(iter(stacked.values())).device)

    def forward(inputs: Inputs, draw: DrawMasks) -> Tensor:
        def member(tensors: dict[str, Tensor], position: Tensor) -> Tensor:
            def model(*args: Any, **kwargs: Any) -> Any:
                return torch.func.functional_call(template, tensors, args, kwargs)

            with _OwnDropout(draw, position):
                return call_model(model, private_copy(inputs), width)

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
