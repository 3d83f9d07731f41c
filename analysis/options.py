"""What the user may set about an analysis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.io.errors import InputError
from analysis.io.text import listed, quoted
from analysis.predictions import Predictions

THRESHOLD_METRICS = ("f1", "balanced_accuracy", "accuracy")


@dataclass(frozen=True)
class Options:
    """See `analysis.analyze` for the meaning of each."""

    delta: float = 0.05
    target_range: tuple[float, float] | None = None
    floor: float | None = None
    tolerance: float | None = None
    weights: Sequence[float] | None = None
    coverage: float = 0.9
    abstain: float = 0.1
    metric: str | None = None
    costs: tuple[float, float] | None = None
    positive: Any = None
    not_independent: bool = False
    by: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = [self.by] if isinstance(self.by, str | int) else self.by or ()
        object.__setattr__(self, "by", tuple(dict.fromkeys(map(str, names))))

    @property
    def subset_tolerance(self) -> float:
        return 0.01 if self.tolerance is None else self.tolerance

    def check(self, predictions: Predictions) -> None:
        if not 1e-100 <= self.delta <= 0.5:
            raise InputError(
                f"--delta is {self.delta}, but it is the chance that a certificate fails, above 0 "
                "and at most 0.5. For 95% confidence use 0.05."
            )
        if not 0 <= self.subset_tolerance < math.inf:
            raise InputError(f"--tolerance is {self.tolerance}, but must be 0 or more.")
        check_fractions(self.coverage, self.abstain)
        self._check_threshold(predictions)
        classes = predictions.task_class.classes(predictions.names)
        if self.floor is not None:
            if not predictions.task_class.has_probabilities:
                raise InputError(f"--floor needs probabilities, not {predictions.kind}.")
            if not 0 < self.floor < 1 / classes:
                raise InputError(f"--floor is {self.floor}, not between 0 and 1/{classes}.")
        if self.target_range is not None:
            _check_range(self.target_range, predictions)
        if self.weights is not None:
            weights = np.asarray(self.weights, dtype=float)
            if weights.shape != (predictions.size,):
                raise InputError(
                    f"--weights has {weights.size} numbers for {predictions.size} members."
                )
            if not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
                raise InputError("--weights must be finite, non-negative and not all zero.")

    def _check_threshold(self, predictions: Predictions) -> None:
        if (self.metric, self.costs, self.positive) == (None, None, None):
            return
        if predictions.task_class.has_label_thresholds:
            if self.positive is not None:
                raise InputError("--positive picks one of two classes, and this is multilabel.")
        elif not predictions.is_binary:
            raise InputError("--metric, --costs and --positive need probabilities of two classes.")
        if self.metric not in (None, *THRESHOLD_METRICS):
            raise InputError(
                f"--metric is {self.metric!r}, but must be one of {', '.join(THRESHOLD_METRICS)}."
            )
        if self.costs is not None and self.metric is not None:
            raise InputError("Give --metric or --costs, not both.")
        if self.costs is not None and not (
            len(self.costs) == 2 and all(0 < cost < math.inf for cost in self.costs)
        ):
            raise InputError("--costs takes two numbers above 0: for a false alarm and for a miss.")
        self.positive_class(predictions.names)

    def positive_class(self, names: list[Any]) -> int:
        """Its position among two classes; by default the second."""
        if self.positive is None:
            return 1
        if str(self.positive) not in map(str, names):
            raise InputError(f"--positive is {quoted(self.positive)}, not one of {listed(names)}.")
        return list(map(str, names)).index(str(self.positive))

    def given_weights(self) -> np.ndarray | None:
        if self.weights is None:
            return None
        weights = np.asarray(self.weights, dtype=float)
        return weights / weights.sum()

    def probability_floor(self, classes: int) -> float:
        # The default spreads 1% of the probability evenly, and never looks at the data.
        return 0.01 / classes if self.floor is None else self.floor


def _check_range(target_range: tuple[float, float], predictions: Predictions) -> None:
    if not predictions.task_class.has_intervals:
        raise InputError(f"--range bounds regression targets, and this is {predictions.task}.")
    if len(target_range) != 2 or not 1e-60 < target_range[1] - target_range[0] < 1e60:
        raise InputError(f"--range is {target_range}, but needs finite LOW < HIGH.")
    low, high = target_range
    outside = predictions.labels[(predictions.labels < low) | (predictions.labels > high)]
    if outside.size:
        raise InputError(
            f"The target {outside[0]:g} lies outside --range {low:g} {high:g}. The range must hold "
            "every value the target can take, from what you know of it and not from this sample."
        )


def check_fractions(coverage: float | None, abstain: float | None) -> None:
    for flag, value, example in (("--coverage", coverage, 0.9), ("--abstain", abstain, 0.1)):
        if value is not None and not 0 < value < 1:
            raise InputError(f"{flag} is {value}, but must lie between 0 and 1, as {example} does.")
