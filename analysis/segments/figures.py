"""Loss, bias, diversity and coverage in each segment of a column, with 95% intervals."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

from analysis.grouping import Grouping, members_of
from analysis.io.columns import Column
from analysis.predictions import Predictions
from analysis.scores import Scores
from analysis.tasks.base import Outcome, covered_shares
from analysis.wording import is_rate

_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: list[float] | None

    @classmethod
    def of(cls, values: np.ndarray, least: float = -np.inf) -> Self:
        """Wilson's interval for booleans, and Student's for numbers, none of them below `least`."""
        count, mean = len(values), float(values.mean())
        if values.dtype == bool:
            centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
            margin = _Z * np.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
            return cls(mean, [max(0.0, float(centre - margin)), min(1.0, float(centre + margin))])
        if count < 2:
            return cls(mean, None)
        margin = stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count)
        return cls(mean, [max(least, float(mean - margin)), float(mean + margin)])


@dataclass(frozen=True)
class Segment:
    """The examples whose `column` has the value, or lies in the range, that `segment` names.

    Attributes:
        prediction: Its mean, beside that of the `truth`; `bias` is the first minus the second.
        coverage: Of intervals or sets at the analysis's level, if it could be measured.
    """

    column: str
    segment: str
    examples: int
    loss: Estimate
    error: Estimate | None
    prediction: Estimate | None
    truth: Estimate | None
    bias: Estimate | None
    diversity: Estimate
    coverage: Estimate | None


@dataclass(frozen=True, eq=False)
class ByExample:
    """Gives values for the examples at some `rows`, whose means are a segment's figures.

    Attributes:
        outcome: That of the default predictor.
        covered: [N, D] which of each example's truths were covered; NaN if not measured.
        positive: The position of the class to find, among two.
    """

    predictions: Predictions
    scores: Scores
    outcome: Outcome
    covered: np.ndarray | None
    positive: int

    @property
    def least_loss(self) -> float:
        return self.scores.task.least_loss

    def losses(self, rows: np.ndarray) -> np.ndarray:
        return self.outcome[self.scores.loss][rows]

    def compared(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Predictions and truths, which votes lack."""
        return self.scores.task.compared(self.outcome, self.scores.labels, rows, self.positive)

    def segment(self, column: str, label: str, rows: np.ndarray) -> Segment:
        prediction = truth = bias = None
        compared = self.compared(rows)
        if compared is not None:
            prediction, truth = map(Estimate.of, compared)
            bias = Estimate.of(compared[0] - compared[1])
        error_loss, rho = self.scores.task.error_loss, np.array(self.predictions.default.weights)
        wrong = self.outcome[error_loss] if is_rate(error_loss) else None
        diversity = self.scores.take(rows).collect(
            lambda block: block.by_example(block.diversities(rho))
        )
        return Segment(
            column=column,
            segment=label,
            examples=len(rows),
            loss=Estimate.of(self.losses(rows), self.least_loss),
            error=None if wrong is None else Estimate.of(wrong[rows], 0.0),
            prediction=prediction,
            truth=truth,
            bias=bias,
            diversity=Estimate.of(diversity, 0.0),
            coverage=self.coverage(rows),
        )

    def coverage(self, rows: np.ndarray) -> Estimate | None:
        if self.covered is None:
            return None
        shares = covered_shares(self.covered[rows])
        shares = shares[~np.isnan(shares)]
        if not len(shares):
            return None
        return Estimate.of(shares == 1 if np.isin(shares, (0, 1)).all() else shares, 0.0)

    def by(self, column: Column, values: np.ndarray) -> list[Segment]:
        """The column's segments that have examples."""
        grouping = Grouping.of(column, values)
        members = members_of(grouping.assign(values), len(grouping.labels))
        return [
            self.segment(column.name, label, rows)
            for label, rows in zip(grouping.labels, members, strict=True)
            if len(rows)
        ]
