"""Many members' convolutions as one, on [examples, members * channels, height, width]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

_LANES = 8
_HAS_EIGHT_LANES = torch.backends.cpu.get_cpu_capability() == "AVX2"


def convolve(
    x: Tensor, layer: nn.Conv2d, weights: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    """`weights` is stacked over members. With one group, all of them read the same input."""
    x, weight = x.contiguous(memory_format=torch.channels_last), weights.flatten(0, 1)
    settings: Any = layer.stride, layer.padding, layer.dilation, groups
    if _gains_from_padding(x, layer):
        # The first term gives the values and the weights' gradient, the second the input's.
        y = F.conv2d(x.detach(), weight, bias, *settings)
        y = _PaddedInputGradient.apply(y, x, weight.detach(), settings)
    else:
        y = F.conv2d(x, weight, bias, *settings)
    return y.contiguous(memory_format=torch.channels_last)


def _gains_from_padding(x: Tensor, layer: nn.Conv2d) -> bool:
    """Where it was measured to: for a few channels that nearly fill AVX2's registers."""
    return (
        _HAS_EIGHT_LANES
        and x.is_cpu
        and x.requires_grad
        and _LANES // 2 < layer.in_channels < _LANES
        and layer.out_channels % _LANES == 0
        and not isinstance(layer.padding, str)
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )


class _PaddedInputGradient(torch.autograd.Function):
    """Pads each member's channels to a whole register, for which oneDNN has a faster kernel."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, settings: Any) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.size, ctx.settings = x.shape, settings
        ctx.mark_dirty(y)  # So that it is handed on as it is, not as a view.
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        [weight], (rows, _, height, width) = ctx.saved_tensors, ctx.size
        channels, groups = weight.shape[1], ctx.settings[-1]
        padded = conv2d_input(
            (rows, groups * _LANES, height, width),
            F.pad(weight, (0, 0, 0, 0, 0, _LANES - channels)),
            gradient.contiguous(),
            *ctx.settings,
        )
        own = padded.unflatten(1, (groups, _LANES))[:, :, :channels]
        return gradient, own.permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2), None, None
