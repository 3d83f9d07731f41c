"""What members predict, and the loss that they train on. A new loss is a new class here."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor

from members.data.base import DataInfo
from members.diversity import Term
from members.specs import Measure


@dataclass(frozen=True)
class Task(ABC):
    """Axes are members m, examples n, and classes C or targets D."""

    kind: ClassVar[Literal["log_probs", "values"]]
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

    def outputs_in_own_units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.asarray(self.info.target_scale) + np.asarray(self.info.target_mean)

    def scores_in_own_units(self, scores: np.ndarray) -> np.ndarray:
        return scores * np.asarray(self.info.target_scale)


def make_task(info: DataInfo, label_smoothing: float = 0.0) -> Task:
    return SquaredError(info) if info.task == "regression" else CrossEntropy(info, label_smoothing)
