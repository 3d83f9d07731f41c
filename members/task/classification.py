"""One class for each example."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from analysis.io.onnx_graph import Value
from members.task.base import Fitted, Task, sums_to_one


@dataclass(frozen=True)
class CrossEntropy(Task):
    """Outputs are log-probabilities, and the score is log p(y|x)."""

    kind = "log_probs"
    can_rule_out = True
    objective_keys = ("class_weights", "label_smoothing", "unlabelled_diversity")
    label_smoothing: float = 0.0

    @property
    def takes_one_logit(self) -> bool:
        return self.width == 2

    @property
    def booster_classes(self) -> int:
        return self.width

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

    def averaged(self, outputs: Tensor) -> Tensor:
        return outputs.exp()

    def outputs_of_average(self, average: Tensor) -> Tensor:
        return average.clamp(min=torch.finfo(average.dtype).tiny).log()

    def export_averaged(self, outputs: Value) -> Value:
        return outputs.op("Exp")

    def correct(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1) == targets

    def final_activation(self, raw: Tensor, ends_in_sigmoid: bool) -> str | None:
        if sums_to_one(raw):
            return "softmax"
        has_one_logit = not raw[:, 0].any()
        return "sigmoid" if has_one_logit and ends_in_sigmoid else None

    def initial_bias(self, targets: np.ndarray) -> np.ndarray:
        return np.log(np.bincount(targets, minlength=self.width) / len(targets) + 1e-4)

    def constant(self, targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """The class frequencies, with half an example added to each class."""
        counts = np.bincount(targets, weights, self.width) + 0.5
        return np.log(counts / counts.sum())

    def fit_linear(self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> Fitted:
        from sklearn.linear_model import LogisticRegression

        encoder = self._code_encoder(len(x), "auto")
        model = LogisticRegression(max_iter=200)
        model.fit(encoder.fit_transform(x, targets), targets, weights)

        def outputs(features: np.ndarray) -> np.ndarray:
            # A class that training lacks must not make the loss infinite.
            probabilities = np.zeros((len(features), self.width))
            probabilities[:, model.classes_] = model.predict_proba(encoder.transform(features))
            probabilities = probabilities.clip(1e-7)
            return np.log(probabilities / probabilities.sum(axis=1, keepdims=True))

        return outputs
