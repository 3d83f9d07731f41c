"""Many members' linear layers with ReLUs between them, as one operation for autograd on a CPU.

Small layers spend more time in autograd and on temporaries than on arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_INPUTS = 16
_RELU_BACKWARD = torch.ops.aten.threshold_backward.grad_input


def stacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[m, units, n] from each member's own [m, inputs, n], or from the [inputs, n] of all."""
    if x.ndim == 3:
        return weight @ x if bias is None else torch.baddbmm(bias.unsqueeze(2), weight, x)
    flat = weight.flatten(0, 1)
    product = flat @ x if bias is None else torch.addmm(bias.reshape(-1, 1), flat, x)
    return product.view(weight.shape[0], -1, x.shape[1])


class Perceptron(torch.autograd.Function):
    """Takes an input as `stacked_linear` does, and then each layer's weight and bias.

    An input that all members share is a batch, and gets no gradient. The backward pass can run
    only once.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        weights, inputs = parameters[::2], list[Tensor]()
        for weight, bias in zip(weights, parameters[1::2], strict=True):
            inputs.append(x.relu_() if inputs else x)
            x = stacked_linear(x, weight, bias)
        ctx.save_for_backward(*inputs, *weights)
        # Autograd would refuse an activation that works in place on a view.
        return x.detach() if len(weights) == 1 else x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, dtype = ctx.saved_tensors, gradient.dtype
        saved = [each if each.dtype == dtype else each.to(dtype) for each in saved]  # By autocast.
        layers = len(saved) // 2
        found: list[Tensor] = []
        for layer in reversed(range(layers)):
            x, weight = saved[layer], saved[layers + layer].mT
            if x.ndim == 2:
                return None, *_shared_gradients(x, gradient), *found
            found = [torch.bmm(gradient, x.mT), gradient.sum(2), *found]
            if layer == 0:
                gradient = torch.bmm(weight, gradient)
            elif weight.shape[2] == 1:  # An outer product, at which BLAS is slow.
                gradient = _through_relu(gradient, x).mul_(weight)
            else:
                gradient = _through_relu(torch.bmm(weight, gradient), x)
        return gradient, *found


def _through_relu(gradient: Tensor, hidden: Tensor) -> Tensor:
    """Overwrites the ReLU's output, which is no longer needed and is still in the cache."""
    return _RELU_BACKWARD(gradient, hidden, 0, grad_input=hidden)


def _shared_gradients(x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Of the weight and bias of a layer on [inputs, n] examples."""
    members, units, _ = gradient.shape
    flat = gradient.flatten(0, 1)
    if x.shape[0] >= _FEW_INPUTS:
        return torch.mm(flat, x.T).view(members, units, -1), gradient.sum(2)
    # BLAS computes this transpose four times as fast. The row of ones gives the bias's.
    both = torch.mm(F.pad(x, (0, 0, 0, 1), value=1.0), flat.T).view(-1, members, units)
    return both[:-1].permute(1, 2, 0).contiguous(), both[-1]
