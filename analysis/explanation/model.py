"""A model as the explanations see it: a function of rows whose columns can be exchanged."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from analysis.predictor import Predictor


@dataclass(frozen=True)
class OutputReader:
    """Reads predictions, losses and disagreement from the members' [M, n, width] outputs."""

    predictor: Predictor

    @property
    def loss(self) -> str:
        return self.predictor.task_class.point_loss

    def values(self, outputs: np.ndarray) -> np.ndarray:
        """[n, K] the ensemble's probability of each class or label, or value of each target."""
        combined = self.predictor.combine(outputs)
        return combined.prediction if combined.probabilities is None else combined.probabilities

    def member_values(self, outputs: np.ndarray) -> np.ndarray:
        """[M, n, K] the same for each member."""
        return self.predictor.task_class.member_values(outputs)

    def losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """[n] the ensemble's log loss or squared error."""
        return self.predictor.task_class.point_losses(self.values(outputs), targets)

    def deviations(self, outputs: np.ndarray) -> np.ndarray:
        """[M, n, K] each member's values minus their weighted mean."""
        values = self.member_values(outputs)
        return values - np.tensordot(self.predictor.weights, values, axes=1)

    def variance(self, deviations: np.ndarray) -> np.ndarray:
        """[...] the weighted variance over members, from [M, ...] deviations."""
        return np.tensordot(self.predictor.weights, np.square(deviations), axes=1)


@dataclass(frozen=True)
class ColumnModel(OutputReader):
    """An ensemble, and a pool of rows with `columns` columns to build its inputs from.

    Attributes:
        outputs: Takes [n, columns] `sources`, and gives the members' outputs for the rows whose
            column j is that of the pool's row sources[i, j].
    """

    outputs: Callable[[np.ndarray], np.ndarray]
    columns: int

    def whole(self, rows: np.ndarray) -> np.ndarray:
        """[n, columns] the sources of these rows as they are."""
        return np.repeat(rows.astype(np.int32)[:, None], self.columns, axis=1)
