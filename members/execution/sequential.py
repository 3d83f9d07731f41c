"""Runs many members that are plain stacks of known layers, several times cheaper than vmap.

Feature maps are [examples, members * channels, height, width], so that one grouped convolution
serves all members and narrow ones fill the vector units together. Dense activations are
[members, features, examples], so that batch norm sees members' features as channels without a
copy. The first layer of either kind reads the one batch that all members share.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from members.execution.dropout import DrawMasks
from members.execution.perceptron import Perceptron, stacked_linear

Layers = list[tuple[str, nn.Module]]

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity)
_SPATIAL = (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_DENSE = (nn.Linear, nn.BatchNorm1d, nn.Dropout)


@dataclass(frozen=True)
class FusibleSequential:
    """Layers, each with the prefix of its tensors' names, before and after a Flatten."""

    spatial: Layers
    dense: Layers
    flattens: bool

    @classmethod
    def of(cls, module: nn.Module) -> "FusibleSequential | None":
        layers = list(_layers(module))
        kinds = [type(layer) for _, layer in layers]
        cut = kinds.index(nn.Flatten) if nn.Flatten in kinds else -1
        stack = cls(layers[: max(cut, 0)], layers[cut + 1 :], cut >= 0)
        own_weights = sum(len(list(layer.parameters())) for _, layer in layers)
        is_known = (
            (not stack.spatial or _is_run_of(stack.spatial, _SPATIAL))
            and _is_run_of(stack.dense, _DENSE)
            and all(_has_usual_settings(layer) for _, layer in layers)
            and len(list(module.parameters())) == own_weights
            and not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
        )
        return stack if is_known else None

    def takes(self, inputs: Tensor) -> bool:
        return inputs.ndim == 4 if self.spatial else self.flattens or inputs.ndim == 2

    def over(self, stacked: dict[str, Tensor], count: int) -> Callable[[Tensor, DrawMasks], Tensor]:
        """A function from one batch to [count, n, outputs]."""
        spatial, dense = (
            [
                (layer, {n: stacked[prefix + n] for n in layer.state_dict()})
                for prefix, layer in part
            ]
            for part in (_pooling_first(self.spatial), self.dense)
        )

        # A bias changes no maximum's place, and costs less on the smaller maps behind the pooling.
        pools = [type(layer) is nn.MaxPool2d for layer, _ in spatial] + [False]
        perceptrons = _perceptrons(dense)

        def forward(x: Tensor, draw: DrawMasks) -> Tensor:
            rows = x.shape[0]
            late_bias = None
            for position, (layer, own) in enumerate(spatial):
                if type(layer) is nn.Conv2d:
                    bias = own["bias"].reshape(-1) if "bias" in own else None
                    if pools[position + 1]:
                        bias, late_bias = None, bias
                    x = _convolve(x, layer, own["weight"], bias, groups=count if position else 1)
                elif type(layer) is nn.BatchNorm2d:
                    x = _batch_norm(x, layer, own)
                else:
                    x = layer.forward(x)
                    if late_bias is not None:
                        x, late_bias = x.add_(late_bias.view(-1, 1, 1)), None
            x = x.reshape(rows, count, -1).permute(1, 2, 0) if spatial else x.flatten(1).t()
            done = 0
            for position, (layer, own) in enumerate(dense):
                if position < done:
                    continue
                if position in perceptrons and x.is_cpu:
                    x = Perceptron.apply(x, *perceptrons[position])
                    done = position + len(perceptrons[position]) - 1
                elif type(layer) is nn.Linear:
                    x = stacked_linear(x, own["weight"], own.get("bias"))
                elif type(layer) is nn.BatchNorm1d:
                    x = _batch_norm(x.reshape(1, -1, rows), layer, own).view(x.shape)
                elif type(layer) is nn.Dropout:
                    if layer.training and layer.p:
                        x = x * draw((rows, x.shape[1]), layer.p, x).mT
                else:
                    x = layer.forward(x)
            # Transposed, one output's gradient gets strides that send bmm down a slow path.
            return x.mT if x.shape[1] > 1 else x.view(count, rows, 1)

        return forward


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for name, child in module._modules.items():
            assert child is not None
            yield from _layers(child, f"{prefix}{name}.")
    else:
        yield prefix, module


def _pooling_first(layers: Layers) -> Layers:
    """Max-pooling before a ReLU gives the same as after it, and leaves the ReLU less to do."""
    ordered = list(layers)
    for k in range(1, len(ordered)):
        if [type(layer) for _, layer in ordered[k - 1 : k + 1]] == [nn.ReLU, nn.MaxPool2d]:
            ordered[k - 1], ordered[k] = ordered[k], ordered[k - 1]
    return ordered


def _is_run_of(layers: Layers, kinds: tuple[type[nn.Module], ...]) -> bool:
    """Whether it opens with the first of `kinds`, and holds only those and activations."""
    found = [type(layer) for _, layer in layers]
    return found[:1] == [kinds[0]] and set(found) <= {*kinds, *_ELEMENTWISE}


def _has_usual_settings(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.groups == 1 and layer.padding_mode == "zeros"
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        return bool(layer.track_running_stats and layer.momentum)
    return not isinstance(layer, nn.Flatten) or (layer.start_dim, layer.end_dim) == (1, -1)


def _convolve(
    x: Tensor, layer: nn.Conv2d, weights: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    """`weights` is stacked over members. With one group, all of them read the same input."""
    x, weight = x.contiguous(memory_format=torch.channels_last), weights.flatten(0, 1)
    y = F.conv2d(x, weight, bias, layer.stride, layer.padding, layer.dilation, groups)
    return y.contiguous(memory_format=torch.channels_last)


def _perceptrons(dense: list[tuple[nn.Module, dict[str, Tensor]]]) -> dict[int, list[Tensor]]:
    """The weights and biases of each run of linear layers and ReLUs, by its first position."""
    kinds = [type(layer) for layer, _ in dense]
    found: dict[int, list[Tensor]] = {}
    first = last = None
    for position, (_, own) in enumerate(dense):
        if kinds[position] is not nn.Linear or "bias" not in own:
            continue
        if first is None or last != position - 2 or kinds[position - 1] is not nn.ReLU:
            first = position
        found.setdefault(first, []).extend([own["weight"], own["bias"]])
        last = position
    return found


def _batch_norm(
    x: Tensor, layer: nn.BatchNorm1d | nn.BatchNorm2d, own: dict[str, Tensor]
) -> Tensor:
    if layer.training:
        own["num_batches_tracked"].add_(1)
    mean, variance, weight, bias = (
        own[name].reshape(-1) if name in own else None
        for name in ("running_mean", "running_var", "weight", "bias")
    )
    assert layer.momentum is not None
    return F.batch_norm(x, mean, variance, weight, bias, layer.training, layer.momentum, layer.eps)
