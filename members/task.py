"""What members predict, and the loss that they train on. A new loss is a new class here."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from analysis.io.errors import InputError
from members.data.base import DataInfo
from members.diversity import Term
from members.specs import TASK_NAMES, Measure

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
# In standardised units. Without it, one repeated target could send the loss to minus infinity.
_LEAST_STD = 1e-3


@dataclass(frozen=True)
class Task(ABC):
    """Axes are members m, examples n, and classes C or targets D."""

    kind: ClassVar[Literal["log_probs", "values", "gaussian"]]
    """What the outputs are called in a prediction file."""
    info: DataInfo

    @property
    def width(self) -> int:
        """The numbers that a model returns for each example."""
        return self.info.outputs

    @property
    def score_shape(self) -> tuple[int, ...]:
        """Of one member's score on one example."""
        return ()

    @property
    def takes_one_logit(self) -> bool:
        return False

    def term(self, measure: Measure) -> Term:
        """The diversity term that fits the scores."""
        return measure

    def targets(self, values: np.ndarray) -> np.ndarray:
        """A split's targets as the loss takes them."""
        return values

    def outputs(self, raw: Tensor) -> Tensor:
        """[m, n, width] in float32, whatever the models ran in."""
        return raw.float()

    @abstractmethod
    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[m, n] or [m, n, D]: all that the diversity term needs, and so all that is exchanged."""

    @abstractmethod
    def loss(self, outputs: Tensor, scores: Tensor) -> Tensor:
        """Each member's loss on each example, shaped like the scores."""

    def loss_gradient(self, scores: Tensor) -> Tensor | None:
        """The loss's derivative in the scores. Optional: it saves small models autograd's time."""
        return None

    def outputs_in_own_units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def scores_in_own_units(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def comparable(self, outputs: np.ndarray) -> np.ndarray:
        """Outputs in own units, on a scale where 1 is a large difference."""
        return (outputs - self.info.target_mean) / self.info.target_scale


@dataclass(frozen=True)
class CrossEntropy(Task):
    """Outputs are log-probabilities, and the score is log p(y|x)."""

    kind = "log_probs"
    label_smoothing: float = 0.0

    @property
    def takes_one_logit(self) -> bool:
        return self.width == 2

    def outputs(self, raw: Tensor) -> Tensor:
        return raw.float().log_softmax(-1)

    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.gather(2, targets[None, :, None].expand(len(outputs), -1, 1)).squeeze(2)

    def loss(self, outputs: Tensor, scores: Tensor) -> Tensor:
        if not self.label_smoothing:
            return -scores
        return -(1 - self.label_smoothing) * scores - self.label_smoothing * outputs.mean(-1)

    def loss_gradient(self, scores: Tensor) -> Tensor | None:
        return None if self.label_smoothing else torch.full_like(scores, -1)

    def comparable(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(outputs)


@dataclass(frozen=True)
class SquaredError(Task):
    """Outputs are standardised targets, and the score is the error."""

    kind = "values"

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.width,)

    def term(self, measure: Measure) -> Term:
        return "squared"

    def targets(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.info.target_mean) / self.info.target_scale).astype(np.float32)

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
class Gaussian(Task):
    """Outputs are D standardised means, then D standard deviations; the score is log p(y|x)."""

    kind = "gaussian"

    @property
    def width(self) -> int:
        return 2 * self.info.outputs

    def targets(self, values: np.ndarray) -> np.ndarray:
        return SquaredError(self.info).targets(values)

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


def make_task(info: DataInfo, loss: str = "auto", label_smoothing: float = 0.0) -> Task:
    """The task that `objective.loss` names for this data."""
    if loss not in TASK_NAMES:
        raise InputError(f"The loss '{loss}' is unknown. If a newer Ensemblage stored it, upgrade.")
    if info.task == "regression":
        return Gaussian(info) if loss == "gaussian" else SquaredError(info)
    if loss == "gaussian":
        raise InputError(
            "objective.loss=gaussian is for regression, but the task is classification."
        )
    return CrossEntropy(info, label_smoothing)
