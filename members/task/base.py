"""What training, prediction and the baselines ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from analysis.io.onnx_graph import Value
from members.data.base import DataInfo
from members.diversity import Term
from members.specs import TARGET_FORMS, Measure

Fitted = Callable[[np.ndarray], np.ndarray]
"""From [n, F] features to [n, width] outputs in own units."""


@dataclass(frozen=True)
class Task(ABC):
    """Axes are members m, examples n, and classes C, targets D or labels L."""

    kind: ClassVar[Literal["log_probs", "values", "gaussian", "multilabel"]]
    """What the outputs are called in a prediction file."""
    has_std: ClassVar[bool] = False
    """Whether the outputs are means and then standard deviations, and the loss a density's."""
    can_rule_out: ClassVar[bool] = False
    """Whether an output may be minus infinity, as a probability of zero."""
    objective_keys: ClassVar[tuple[str, ...]] = ()
    """Those that it takes of class_weights, label_smoothing and unlabelled_diversity."""
    model_format: ClassVar[int] = 2
    """The first format of model.json whose readers know it."""
    info: DataInfo

    @property
    def has_classes(self) -> bool:
        """This and the next are as in TargetForm."""
        return TARGET_FORMS[self.info.task].has_classes

    @property
    def has_probabilities(self) -> bool:
        return TARGET_FORMS[self.info.task].has_probabilities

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

    @property
    def booster_classes(self) -> int:
        """The classes of one booster of trees, or 0 for amounts."""
        return 0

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

    def averaged(self, outputs: Tensor) -> Tensor:
        """Outputs as an ensemble averages them: probabilities, where there are any."""
        return outputs

    def outputs_of_average(self, average: Tensor) -> Tensor:
        """The inverse of `averaged`."""
        return average

    def export_averaged(self, outputs: Value) -> Value:
        """`averaged`, in an ONNX graph."""
        return outputs

    def correct(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        """[n] how right each example is, from 0 to 1, given [n, width] mean probabilities."""
        return None

    def final_activation(self, raw: Tensor, ends_in_sigmoid: bool) -> str | None:
        """A model's last step, "softmax" or "sigmoid", if the loss would apply it again."""
        return None

    def initial_bias(self, targets: np.ndarray) -> np.ndarray | None:
        """[width] raw outputs that fit these targets, as the loss takes them. None for zeros."""
        return None

    @abstractmethod
    def constant(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """The baseline that ignores the inputs: one output for each name, in own units."""

    @abstractmethod
    def fit_linear(self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> Fitted:
        """The linear baseline."""

    def _code_encoder(self, rows: int, target_type: str) -> Any:
        """The codes of large categories are not amounts, so their mean targets replace them."""
        from sklearn.compose import make_column_transformer
        from sklearn.model_selection import KFold
        from sklearn.preprocessing import TargetEncoder

        folds = KFold(min(5, rows), shuffle=True, random_state=0)
        means = TargetEncoder(target_type=target_type, cv=folds)
        codes = [position for position, _ in self.info.embedded]
        return make_column_transformer((means, codes), remainder="passthrough")


def sums_to_one(raw: Tensor) -> bool:
    """Whether each of the [n, width] rows looks like a softmax."""
    return bool(torch.all(raw >= 0) and torch.all((raw.sum(1) - 1).abs() < 1e-5))
