"""What each training example counts for in a member's loss."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ExampleWeights:
    """Sample weights, class weights and folds. Each may be absent.

    The weights are divided by their mean over the data. Dividing by a batch's own sum would take
    most of a rare class's weight away again, in just the batches that hold it.
    """

    targets: np.ndarray
    sample_weights: np.ndarray | None = None
    """[N]"""
    class_weights: np.ndarray | None = None
    """[C]"""
    folds: np.ndarray | None = None
    """[N] the fold of each example."""

    @property
    def are_equal(self) -> bool:
        return self.sample_weights is None and self.class_weights is None and self.folds is None

    def mean(self) -> float:
        if self.class_weights is None:
            return 1.0 if self.sample_weights is None else float(self.sample_weights.mean())
        totals = np.bincount(self.targets, self.sample_weights, len(self.class_weights))
        return float(totals @ self.class_weights) / len(self.targets)

    def of(self, rows: np.ndarray) -> np.ndarray:
        """[n] each example's sample weight times its class weight."""
        weights = np.ones(len(rows)) if self.sample_weights is None else self.sample_weights[rows]
        if self.class_weights is None:
            return weights
        return weights * self.class_weights[self.targets[rows]]


class BatchWeights:
    """Gives the weights of a batch, for members that hold out these folds."""

    def __init__(self, weights: ExampleWeights, held_out: list[int]) -> None:
        self._weights, self._mean = weights, weights.mean()
        self._held_out = np.array(held_out)[:, None]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """[m or 1, n] each example's part of a member's loss: 0 in the fold that it holds out."""
        folds = self._weights.folds
        trains = np.ones((1, len(rows)), bool) if folds is None else folds[rows] != self._held_out
        counts = trains.sum(1, keepdims=True).clip(1)
        return (trains * self._weights.of(rows) / (counts * self._mean)).astype(np.float32)
