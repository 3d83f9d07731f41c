"""One or several amounts for each example."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from members.diversity import Term
from members.specs import Measure
from members.task.base import Fitted, Task

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
# In standardised units. Without it, one repeated target could send the loss to minus infinity.
_LEAST_STD = 1e-3


@dataclass(frozen=True)
class _Regression(Task):
    def targets(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.info.target_mean) / self.info.target_scale).astype(np.float32)

    def constant(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        return np.average(targets, axis=0, weights=weights)

    def fit_linear(self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> Fitted:
        from sklearn.linear_model import Ridge

        encoder = self._code_encoder(len(x), "continuous")
        model = Ridge().fit(encoder.fit_transform(x, self.targets(targets)[:, 0]), targets, weights)
        return lambda rows: model.predict(encoder.transform(rows)).reshape(len(rows), -1)


@dataclass(frozen=True)
class SquaredError(_Regression):
    """Outputs are standardised targets, and the score is the error."""

    kind = "values"

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.width,)

    def term(self, measure: Measure) -> Term:
        return "squared"

    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs - targets

    def loss(self, outputs: Tensor, scores: Tensor) -> Tensor:
        return scores * scores

    def loss_gradient(self, scores: Tensor) -> Tensor:
        return scores + scores

    def outputs_in_own_units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.asarray(self.info.target_scale) + np.asarray(self.info.target_mean)

    def scores_in_own_units(self, scores: np.ndarray) -> np.ndarray:
        return scores * np.asarray(self.info.target_scale)


@dataclass(frozen=True)
class Gaussian(_Regression):
    """Outputs are D standardised means, then D standard deviations; the score is log p(y|x)."""

    kind = "gaussian"
    has_std = True

    @property
    def width(self) -> int:
        return 2 * self.info.outputs

    def outputs(self, raw: Tensor) -> Tensor:
        mean, spread = raw.float().chunk(2, dim=-1)
        return torch.cat([mean, F.softplus(spread) + _LEAST_STD], dim=-1)

    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean, std = outputs.chunk(2, dim=-1)
        return -(((targets - mean) / std).square() / 2 + std.log() + _LOG_SQRT_2PI).sum(-1)

    def loss(self, outputs: Tensor, scores: Tensor) -> Tensor:
        return -scores

    def outputs_in_own_units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * self._scale + self._offset

    def scores_in_own_units(self, scores: np.ndarray) -> np.ndarray:
        return scores - np.log(self.info.target_scale).sum()

    def comparable(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs - self._offset) / self._scale

    @property
    def _scale(self) -> np.ndarray:
        return np.tile(self.info.target_scale, 2)

    @property
    def _offset(self) -> np.ndarray:
        return np.pad(self.info.target_mean, (0, self.info.outputs))
