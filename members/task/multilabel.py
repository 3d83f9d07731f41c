"""Any number of labels for each example, each of which is a choice between two classes."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from torch import Tensor

from analysis.io.onnx_graph import Value
from members.task.base import Fitted, Task, sums_to_one

_LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class BinaryCrossEntropy(Task):
    """Outputs are [m, n, L] logits, and each label has its own score, log p(y_l|x).

    The loss and the diversity term are thus those of two classes, averaged over the labels.
    """

    kind = "multilabel"
    objective_keys = ("label_smoothing",)
    model_format = 4
    label_smoothing: float = 0.0

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def booster_classes(self) -> int:
        return 2

    def targets(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)

    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.logsigmoid(outputs * (2 * targets - 1))

    def loss(self, outputs: Tensor, scores: Tensor) -> Tensor:
        if not self.label_smoothing:
            return -scores
        of_either = (F.logsigmoid(outputs) + F.logsigmoid(-outputs)) / 2
        return -(1 - self.label_smoothing) * scores - self.label_smoothing * of_either

    def loss_gradient(self, scores: Tensor) -> Tensor | None:
        return None if self.label_smoothing else torch.full_like(scores, -1)

    def comparable(self, outputs: np.ndarray) -> np.ndarray:
        return expit(outputs)

    def averaged(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def outputs_of_average(self, average: Tensor) -> Tensor:
        return average.logit(eps=_LEAST_PROBABILITY)

    def export_averaged(self, outputs: Value) -> Value:
        # ONNX Runtime's own Sigmoid is an approximation, which loses small probabilities.
        return (outputs.op("Neg").op("Exp") + 1).op("Reciprocal")

    def correct(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.mean((probabilities > 0.5) == targets, axis=1)

    def final_activation(self, raw: Tensor, ends_in_sigmoid: bool) -> str | None:
        if ends_in_sigmoid:
            return "sigmoid"
        return "softmax" if sums_to_one(raw) else None

    def initial_bias(self, targets: np.ndarray) -> np.ndarray:
        return self.constant(targets, None)

    def constant(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """Each label's frequency, with half an example added to either side."""
        frequencies = np.average(targets, axis=0, weights=weights)
        count = len(targets) if weights is None else weights.sum()
        return logit((frequencies * count + 0.5) / (count + 1))

    def fit_linear(self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> Fitted:
        """One logistic regression for each label, or its frequency where it never varies."""
        from sklearn.linear_model import LogisticRegression

        constant, models = self.constant(targets, weights), {}
        counted = targets if weights is None else targets[weights > 0]
        for label in np.flatnonzero(np.ptp(counted, axis=0)):
            encoder, own = self._code_encoder(len(x), "binary"), targets[:, label]
            model = LogisticRegression(max_iter=200)
            models[label] = encoder, model.fit(encoder.fit_transform(x, own), own, weights)

        def outputs(features: np.ndarray) -> np.ndarray:
            logits = np.tile(constant, (len(features), 1))
            for label, (encoder, model) in models.items():
                logits[:, label] = model.decision_function(encoder.transform(features))
            return logits.clip(logit(_LEAST_PROBABILITY), -logit(_LEAST_PROBABILITY))

        return outputs
