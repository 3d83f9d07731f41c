"""The member for tables, with ideas from RealMLP (Holzmüller et al. 2024).

One function runs any number of members, from tensors stacked as [m, ...]. Activations are
[m, units, n]: with the examples last, the periodic embedding needs no copy.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from analysis.io.errors import InputError

CATEGORY_DIM = 4
_PERIODIC_DIM = 3
_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 0.1, 20.0
# A split must lower the impurity by this many times what one example adds to it.
_SIGNIFICANCE = 4.0
_CLIP = 3.0
_EXAMPLES_FOR_LAYERS = 1024


@dataclass(frozen=True)
class Sample:
    """Training examples that a member takes its scaling, thresholds and first weights from."""

    features: np.ndarray
    """[N, F]"""
    targets: np.ndarray
    """[N] class indices, or [N, D] standardised values."""
    indicators: np.ndarray
    """[F] true for one-hot features and missing-value flags, which stay 0 and 1."""
    bias: np.ndarray | None
    """[outputs] what the member first predicts, if not zeros."""


class TabularMember(nn.Module):
    """An MLP on robustly scaled features, their periodic embeddings and a small tree's splits.

    Args:
        width, depth: Of the hidden layers.
        dropout: After each hidden layer.
        thresholds: The most splits that become inputs. Each member has a tree of its own.
        frequencies: The cosines in each number's embedding, or 0 for none.
        periodic_gain: How large those embeddings start.
        numbers: The positions of the features that get one.
        embedded: The position and the number of codes of each large category.
    """

    center: Tensor
    spread: Tensor
    split_feature: Tensor
    split_threshold: Tensor
    numbers: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        width: int = 128,
        depth: int = 3,
        dropout: float = 0.1,
        thresholds: int = 64,
        frequencies: int = 12,
        periodic_gain: float = 1.0,
        numbers: Sequence[int] = (),
        embedded: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__()
        sizes = {
            "width": width,
            "depth": depth,
            "thresholds": thresholds,
            "frequencies": frequencies,
        }
        for name, value in sizes.items():
            least = int(name == "width")
            if type(value) is not int or value < least:
                raise InputError(
                    f"model_args.{name}={value!r} must be a whole number from {least}."
                )
        if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
            raise InputError(f"model_args.dropout={dropout!r} must be at least 0 and below 1.")
        self.width, self.depth, self.dropout = width, depth, dropout
        self.codes = [position for position, _ in embedded]
        features, numbers = math.prod(input_shape), numbers if frequencies else ()
        self.register_buffer("center", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.register_buffer("split_feature", torch.zeros(thresholds, dtype=torch.int64))
        # Beyond the clipped features, so that a spare threshold never fires.
        self.register_buffer("split_threshold", torch.full((thresholds, 1), _CLIP + 1))
        self.register_buffer("numbers", torch.tensor(numbers, dtype=torch.int64))

        def add(name: str, *shape: int) -> Tensor:
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
            return self.get_parameter(name).data

        if numbers:
            shape = (len(numbers), frequencies, 1)
            scales = _LOWEST_FREQUENCY * (_HIGHEST_FREQUENCY / _LOWEST_FREQUENCY) ** torch.rand(
                shape
            )
            add("frequency", *shape).normal_().mul_(scales)
            add("phase", *shape).uniform_(-math.pi, math.pi)
            bound = periodic_gain / math.sqrt(frequencies)
            add("periodic", len(numbers), _PERIODIC_DIM, frequencies).uniform_(-bound, bound)
        for column, (_, count) in enumerate(embedded):
            add(f"category{column}", count, CATEGORY_DIM).zero_()
        fan_in = features + thresholds + len(numbers) * _PERIODIC_DIM + len(embedded) * CATEGORY_DIM
        add("scale", fan_in, 1).fill_(1)
        for layer, units in enumerate([width] * depth + [outputs]):
            add(f"weight{layer}", units, fan_in).normal_()
            add(f"bias{layer}", units, 1).zero_()
            fan_in = units

    def forward(self, x: Tensor) -> Tensor:
        masks = []
        if self.training and self.dropout:
            masks = list(F.dropout(x.new_ones(self.depth, 1, self.width, len(x)), self.dropout))
        return self.run_stacked(self._as_stack(), x, masks)[0]

    def run_stacked(self, p: Mapping[str, Tensor], x: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """[m, n, outputs] for members like this one, with a [m, width, n] mask for each layer."""
        h = self._first_inputs(p, x) * p["scale"]
        for layer in range(self.depth + 1):
            weight = p[f"weight{layer}"]
            # Divided by the root of the fan-in here, so that one learning rate fits all layers.
            h = torch.baddbmm(p[f"bias{layer}"], weight * weight.shape[2] ** -0.5, h)
            if layer < self.depth:
                h = F.silu(h) * masks[layer] if masks else F.silu(h)
        return h.mT

    @torch.no_grad()
    def adapt(self, sample: Sample) -> None:
        """Fits the scaling and thresholds, and gives each unit mean 0 and variance 1."""
        self._fit_scaling(sample)
        x = torch.tensor(sample.features, dtype=self.center.dtype)
        if len(self.split_feature):
            self._fit_thresholds(self._scaled(x).T.numpy(), sample.targets)
        h = self._first_inputs(self._as_stack(), x[:_EXAMPLES_FOR_LAYERS])[0]
        for layer in range(self.depth + 1):
            weight, bias = (self.get_parameter(f"{name}{layer}") for name in ("weight", "bias"))
            h = weight @ h / math.sqrt(len(h))
            gain = (1 if layer < self.depth else 0.1) / h.std(1, correction=0, keepdim=True).clamp(
                min=0.01
            )
            weight.mul_(gain)
            bias.copy_(-gain * h.mean(1, keepdim=True))
            h = F.silu(gain * h + bias)
        if sample.bias is not None:
            bias.add_(torch.from_numpy(sample.bias)[:, None])

    def _as_stack(self) -> dict[str, Tensor]:
        return {name: t[None] for name, t in (*self.named_parameters(), *self.named_buffers())}

    def _scaled(self, x: Tensor) -> Tensor:
        """[F, n] from [n, ...], softly clipped. Members of one kind have the same scaling."""
        z = ((x.flatten(1) - self.center) / self.spread).clamp(-1e4, 1e4)
        return (z * (1 + z * z / _CLIP**2).rsqrt()).T.contiguous()

    def _first_inputs(self, p: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """[m, inputs, n]"""
        z, members, rows = self._scaled(x), len(p["scale"]), x.shape[0]
        split = z.index_select(0, p["split_feature"].flatten()).view(
            *p["split_feature"].shape, rows
        )
        parts = [z.expand(members, -1, -1), (split > p["split_threshold"]).to(z.dtype).mul_(2)]
        if len(self.numbers):
            waves = torch.addcmul(p["phase"], 2 * math.pi * p["frequency"], z[self.numbers, None])
            mixed = torch.bmm(p["periodic"].flatten(0, 1), waves.cos().flatten(0, 1))
            parts.append(mixed.view(members, -1, rows))
        for column, position in enumerate(self.codes):
            parts.append(p[f"category{column}"].index_select(1, x[:, position].long()).mT)
        return torch.cat(parts, 1)

    def _fit_scaling(self, sample: Sample) -> None:
        """Numbers by median and interquartile range; two-valued features become -1 and 1."""
        low, q1, median, q3, high = np.quantile(sample.features, [0, 0.25, 0.5, 0.75, 1], axis=0)
        is_number = takes_many_values(sample.features)
        two_valued = ~is_number & ~sample.indicators & (low < high)
        center = np.select([is_number, two_valued], [median, (low + high) / 2], low)
        robust = np.where(q3 > q1, q3 - q1, sample.features.std(0, dtype=np.float64))
        spread = np.select([is_number, two_valued], [robust, (high - low) / 2], 1.0)
        spread[self.codes] = (
            np.inf
        )  # A code is not an amount, and counts only through its embedding.
        self.center.copy_(torch.from_numpy(center))
        self.spread.copy_(torch.from_numpy(spread.clip(1e-30)))

    def _fit_thresholds(self, z: np.ndarray, y: np.ndarray) -> None:
        """Takes the splits of a tree on four fifths of the examples, which give sharp edges."""
        from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

        rows = np.random.permutation(len(z))[: max(1, len(z) * 4 // 5)]
        z, y, classes = z[rows], y[rows], y.ndim == 1
        impurity = 1 - np.square(np.bincount(y) / len(y)).sum() if classes else y.var(0).mean()
        model = (DecisionTreeClassifier if classes else DecisionTreeRegressor)(
            max_leaf_nodes=len(self.split_feature) + 1,
            min_samples_leaf=4,
            min_impurity_decrease=_SIGNIFICANCE * max(float(impurity), 0) / len(y),
            max_features=min(200, max(1, int(0.8 * z.shape[1]))),
            random_state=np.random.randint(2**31),
        )
        with warnings.catch_warnings(action="ignore"):  # Of many classes in few examples.
            tree = model.fit(z, y).tree_
        splits = np.flatnonzero(tree.feature >= 0)
        self.split_feature[: len(splits)] = torch.from_numpy(tree.feature[splits])
        self.split_threshold[: len(splits), 0] = torch.from_numpy(tree.threshold[splits])


def takes_many_values(features: np.ndarray) -> np.ndarray:
    """[F] from [N, F]: whether a feature has more than two values."""
    return ((features != features.min(0)) & (features != features.max(0))).any(0)
