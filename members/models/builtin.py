"""The built-in architectures. Each takes one example's shape and the number of outputs."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from analysis.io.errors import InputError
from members.models.tabular import TabularMember

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU}


def mlp(
    input_shape: Sequence[int],
    outputs: int,
    hidden: Sequence[int] | int = (64, 64),
    activation: str = "relu",
    batch_norm: bool = False,
    dropout: float = 0.0,
) -> nn.Module:
    """Each hidden layer is linear, activation, then optional batch norm and dropout."""
    widths = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
    if not all(type(width) is int and width > 0 for width in widths):
        raise InputError(f"model_args.hidden={hidden!r} must be a list of positive whole numbers.")
    if activation not in _ACTIVATIONS:
        raise InputError(f"model_args.activation must be one of {', '.join(_ACTIVATIONS)}.")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise InputError(f"model_args.dropout={dropout!r} must be at least 0 and below 1.")
    if not isinstance(batch_norm, bool):
        raise InputError(f"model_args.batch_norm={batch_norm!r} must be true or false.")
    layers: list[nn.Module] = [nn.Flatten()]
    width = _size(input_shape)
    for following in widths:
        assert isinstance(following, int)
        layers += [nn.Linear(width, following), _ACTIVATIONS[activation]()]
        if batch_norm:
            layers.append(nn.BatchNorm1d(following))
        if dropout:
            layers.append(nn.Dropout(dropout))
        width = following
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def head(
    input_shape: Sequence[int],
    outputs: int,
    hidden: Sequence[int] | int = 256,
    activation: str = "relu",
    dropout: float = 0.5,
) -> nn.Module:
    """An `mlp` with the defaults for a backbone's features."""
    return mlp(input_shape, outputs, hidden, activation, dropout=dropout)


def lenet5(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """The classic: two unpadded 5x5 convolutions of 6 and 16 channels, then 120 and 84 units."""
    channels, height, width = _image(input_shape, "lenet5", smallest=16)
    area = (((height - 4) // 2 - 4) // 2) * (((width - 4) // 2 - 4) // 2)
    return nn.Sequential(
        *_pooled_convolution(channels, 6, padding=0),
        *_pooled_convolution(6, 16, padding=0),
        nn.Flatten(),
        nn.Linear(16 * area, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, outputs),
    )


def lenet5_wide(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """The paper's: padded 5x5 convolutions of 6, 16 and 120 channels, then 84 units."""
    channels, height, width = _image(input_shape, "lenet5_wide", smallest=4)
    return nn.Sequential(
        *_pooled_convolution(channels, 6, padding=2),
        *_pooled_convolution(6, 16, padding=2),
        nn.Conv2d(16, 120, 5, padding=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(120 * (height // 4) * (width // 4), 84),
        nn.ReLU(),
        nn.Linear(84, outputs),
    )


def resnet20(input_shape: Sequence[int], outputs: int) -> nn.Module:
    """The CIFAR ResNet of He et al. 2015, with 1x1 projection shortcuts."""
    channels, _, _ = _image(input_shape, "resnet20", smallest=4)
    layers = [*_normed_convolution(channels, 16, 3, 1), nn.ReLU(inplace=True)]
    for before, after in ((16, 16), (16, 32), (32, 64)):
        layers += [_Residual(before, after), _Residual(after, after), _Residual(after, after)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, outputs))


BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "tabular": TabularMember,
    "mlp": mlp,
    "head": head,
    "lenet5": lenet5,
    "lenet5_wide": lenet5_wide,
    "resnet20": resnet20,
}


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *_normed_convolution(before, after, 3, stride),
            nn.ReLU(inplace=True),
            *_normed_convolution(after, after, 3, 1),
        )
        projection = _normed_convolution(before, after, 1, stride) if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, images: Tensor) -> Tensor:
        return (self.body(images) + self.shortcut(images)).relu_()


def _normed_convolution(before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(before, after, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return [convolution, nn.BatchNorm2d(after)]


def _pooled_convolution(before: int, after: int, padding: int) -> list[nn.Module]:
    # Pooling first gives the same values as ReLU first, for a quarter of the ReLU's work.
    return [nn.Conv2d(before, after, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()]


def is_one_tensor(input_shape: object) -> bool:
    return isinstance(input_shape, list | tuple) and all(type(n) is int for n in input_shape)


def _size(input_shape: Sequence[int]) -> int:
    if not is_one_tensor(input_shape):
        raise InputError(
            "Built-in models take one tensor, but each example has several. "
            "Name your own with ensemble.model=file.py:factory."
        )
    return math.prod(input_shape)


def _image(input_shape: Sequence[int], model: str, smallest: int) -> Sequence[int]:
    if not is_one_tensor(input_shape) or len(input_shape) != 3 or min(input_shape[1:]) < smallest:
        raise InputError(
            f"ensemble.model={model} needs images of at least {smallest}x{smallest} as "
            f"[channels, height, width], but an example has shape {input_shape}. Try mlp."
        )
    return input_shape
