"""The validation loss, by which early stopping, ASHA and a sweep's winner all choose."""

from typing import Any

import numpy as np

from members.data.example_weights import ExampleWeights
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.state import LossMeter


class ValidationMeter:
    """Sums one epoch's figures, a part of the validation split at a time.

    `ensemble` is the log loss or squared error under the sample weights. Where training minimises
    something else, with class weights or the user's own loss, `loss` is that of the ensemble.
    """

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec, self._split = spec, spec.splits["validation"]
        self._weights = ExampleWeights(self._split.targets, self._split.weights, spec.class_weights)
        self._has_other_loss = spec.class_weights is not None or spec.objective.own_loss is not None
        self._meter = LossMeter()
        self._loss = self._weight = 0.0
        self._correct: list[float] = []

    def add(self, part: slice, scores: np.ndarray, probabilities: np.ndarray | None) -> None:
        """Takes the members' [M, n, ...] scores, and for classes their summed [n, C] outputs."""
        spec, split = self._spec, self._split
        weights = None if split.weights is None else split.weights[part]
        self._meter.add(spec.task.scores_in_own_units(scores), spec.objective.term.name, weights)
        if probabilities is not None:
            correct = spec.task.correct(probabilities / len(scores), split.targets[part])
            if correct is not None:
                self._correct.append(float(correct.sum()))
        if self._has_other_loss:
            weights = self._weights.of(np.arange(part.start, part.stop))
            self._loss += float(weights @ self._losses(part, scores, probabilities))
            self._weight += float(weights.sum())

    def means(self) -> dict[str, Any]:
        means = self._meter.means()
        if self._correct:
            means["accuracy"] = sum(self._correct) / len(self._split)
        if self._has_other_loss:
            means["loss"] = self._loss / self._weight
        return means

    def _losses(
        self, part: slice, scores: np.ndarray, probabilities: np.ndarray | None
    ) -> np.ndarray:
        """[n] the ensemble's loss on each example."""
        task, own_loss = self._spec.task, self._spec.objective.own_loss
        if own_loss is None:
            return np.log(len(scores)) - np.logaddexp.reduce(scores.astype(np.float64), axis=0)
        targets = task.targets(self._split.targets[part])
        if probabilities is None:
            return own_loss.of_ensemble(scores.mean(0) + targets, targets, task)
        return own_loss.of_ensemble(probabilities / len(scores), targets, task)
