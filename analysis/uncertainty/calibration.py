"""Intervals, sets, novelty and abstention for new inputs (docs/uncertainty.md).

The analysis stores a Calibration, and `predict` applies it with the code that calibrated it.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from analysis.io.errors import InputError
from analysis.io.text import counted
from analysis.options import check_fractions
from analysis.tasks import task_of
from analysis.tasks.base import Pooled, Task
from analysis.tasks.distributions import LARGEST_LOSS, class_scores
from analysis.uncertainty.groups import GroupCalibration, PerGroup
from analysis.uncertainty.ranks import RankedScores, examples_needed
from analysis.uncertainty.scale import ErrorScale

NOT_CALIBRATED = "Intervals, sets, novelty and abstention need a test split to calibrate on."
# Inputs unlike any in training get scores from here up, which puts them above all others.
_FAR = 1e100
# The score of a class that training did not have, which no set for a new input can hold.
NEW_CLASS = 1e60


@dataclass(frozen=True)
class Scorer:
    """The scores that get calibrated. Nothing here may depend on the calibration examples.

    Attributes:
        kind: That of the members' outputs; probabilities come as logs.
        scales: One for each regression target.
        extremity_limit: An input whose outputs are more extreme counts as far from training.
        across_folds: A fold has one member, and abstention goes by the spread of all.
        weights: The default predictor's, unless they are equal.
    """

    kind: str
    classes: int
    fold_size: int
    scales: list[ErrorScale]
    extremity_limit: float | None
    across_folds: bool = False
    weights: list[float] | None = None

    @property
    def task(self) -> Task:
        return task_of(self.kind)

    def pool(self, outputs: np.ndarray) -> tuple[Pooled, np.ndarray | None]:
        """Also returns the [N, C] pooled log-probabilities, where there are sets."""
        weights = np.resize(self.weights or 1.0, len(outputs))  # Every fold has the same.
        weights /= weights.sum()
        return self.task.pool(outputs, weights, self.classes, self.fold_size)

    def scale(self, pooled: Pooled) -> np.ndarray:
        """[N, D] root mean square errors to expect."""
        columns = zip(self.scales, pooled.prediction.T, pooled.total.T, strict=True)
        return np.stack([scale(*inputs) for scale, *inputs in columns], axis=1)

    def novelty(self, pooled: Pooled, distances: np.ndarray | None) -> np.ndarray:
        """[N] the mutual information, or the geometric mean of the targets' spreads."""
        scores = pooled.epistemic
        if self.task.has_intervals:
            scores = np.exp(np.log(np.maximum(scores, 1e-300)).mean(axis=1))
        return self._far_inputs_first(scores, pooled, distances)

    def risk(self, pooled: Pooled, distances: np.ndarray | None) -> np.ndarray:
        """[N] what abstention goes by: the entropy, or the error to expect."""
        scores = pooled.epistemic if self.across_folds else pooled.total
        if self.task.has_intervals:  # The spread orders inputs whose scale is the same.
            scores = np.sqrt((self.scale(pooled) ** 2 + 0.1 * scores**2).mean(axis=1))
        return self._far_inputs_first(scores, pooled, distances)

    def _far_inputs_first(
        self, scores: np.ndarray, pooled: Pooled, distances: np.ndarray | None
    ) -> np.ndarray:
        far = np.zeros(len(scores)) if distances is None else distances
        if self.extremity_limit:
            far = far + np.clip(pooled.extremity / self.extremity_limit - 1, 0, LARGEST_LOSS)
        return np.where(far > 0, _FAR * (1 + far), scores)


@dataclass(frozen=True)
class Abstention:
    """Abstaining where the risk score exceeds `cut`, as on about `fraction` of ordinary inputs.

    Attributes:
        accepted: How many calibration examples are left.
        observed: The error rate or squared loss on those, if there are any.
        bound: The certificate for that loss on accepted inputs, if one may be given.
    """

    fraction: float
    cut: float
    accepted: int
    observed: float | None
    bound: float | None


@dataclass(frozen=True)
class Calibration:
    """All that new inputs need, for the run's default predictor.

    Attributes:
        no_guarantee: Why the stated rates are not guaranteed, if they are not.
        unseen_only: It rests on, and covers, the inputs that training did not have.
        uses_inputs: The scores count each input's distance from the training range.
        errors: The conformal scores, for each target or once for the classes or labels.
        groups: Their quantiles within each class and segment. Released versions stored none.
    """

    split: str
    examples: int
    confidence: float
    no_guarantee: str | None
    unseen_only: bool
    uses_inputs: bool
    scorer: Scorer
    errors: list[RankedScores]
    novelty: RankedScores
    abstention: list[Abstention]
    groups: GroupCalibration | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        scales = [ErrorScale(**each) for each in stored["scorer"]["scales"]]
        parts: dict[str, Any] = {
            "scorer": Scorer(**stored["scorer"] | {"scales": scales}),
            "errors": [RankedScores(**each) for each in stored["errors"]],
            "novelty": RankedScores(**stored["novelty"]),
            "abstention": [Abstention(**each) for each in stored["abstention"]],
        }
        if stored.get("groups"):
            parts["groups"] = GroupCalibration.from_json(stored["groups"])
        return cls(**stored | parts)

    def check(self, coverage: float | None, abstain: float | None) -> None:
        """Refuses what cannot be given, and warns where it comes without its guarantee."""
        check_fractions(coverage, abstain)
        if coverage is not None and self.split != "test":
            raise InputError(f"--coverage needs a test split to calibrate on: {self.no_guarantee}")
        examples = self.covering_examples
        if coverage is not None and examples < examples_needed(coverage):
            most = math.floor(1000 * examples / (examples + 1)) / 1000
            raise InputError(
                f"--coverage {coverage:g} needs at least {examples_needed(coverage):,} test "
                f"examples{self._with_a_label} to calibrate on, and there are {examples:,}. Ask "
                f"for at most {most:g}, or train with a larger test split."
            )
        if abstain is not None and not self.abstention:
            raise InputError("--abstain needs a validation split to choose its cut on.")
        for message in self._caveats(coverage, abstain):
            warnings.warn(message, stacklevel=4)

    def _caveats(self, coverage: float | None, abstain: float | None) -> Iterator[str]:
        if self.no_guarantee:
            yield f"No coverage, false-alarm rate or error is guaranteed: {self.no_guarantee}"
        if coverage is not None and (reason := self.why_out_of_reach(coverage)):
            yield f"--coverage {coverage:g} is out of reach: {reason}"
        if abstain is not None:
            chosen = self.abstaining(abstain)
            count, expected = self.examples - chosen.accepted, chosen.fraction * self.examples
            if abs(count - expected) > max(expected / 2, 3 * math.sqrt(expected), 3):
                yield (
                    f"--abstain {abstain:g} abstains on {count:,} of the {self.basis}: their "
                    "scores tie, or are unlike those that the cut was chosen on."
                )

    def why_out_of_reach(self, coverage: float) -> str | None:
        """Why even sets of every class fall short of this level, if they do."""
        scores = self.errors[0]
        if self.scorer.task.has_intervals or not NEW_CLASS <= scores.quantile(coverage) < math.inf:
            return None
        share = float(scores.p_values(np.array([NEW_CLASS]))[0])
        return (
            f"about {share:.0%} of new examples have a class that training did not, so even sets "
            f"of every class cover only about {1 - share:.0%}."
        )

    def per(self, name: str, coverage: float | None) -> PerGroup:
        """The quantiles with which the coverage holds in each class, or segment of a column."""
        if coverage is None:
            raise InputError("--per says where --coverage is to hold, so it needs --coverage.")
        if self.groups is None:
            raise InputError(
                "This calibration has no groups for --per. Make it again with analyze --save, or "
                "for a column with evaluate --save."
            )
        return self.groups.per(name, coverage)

    def abstaining(self, fraction: float) -> Abstention:
        """The stored cut for the largest fraction up to this one, or else for the smallest."""
        fitting = [each for each in self.abstention if each.fraction <= fraction + 1e-9]
        return fitting[-1] if fitting else self.abstention[0]

    def assess(
        self,
        outputs: np.ndarray,
        distances: np.ndarray | None,
        coverage: float | None,
        uncertainty: bool,
        abstain: float | None,
        quantiles: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """What was asked for, by column, from all members' outputs and the inputs' distances.

        `set` is [N, C or L] booleans. For regression, all but `novelty_p` and `abstained` are
        [N, D]. `quantiles`, from `PerGroup.for_rows`, replace those of all examples together.
        """
        scorer, found = self.scorer, {}
        pooled, log_probs = scorer.pool(outputs)
        distances = distances if self.uses_inputs else None
        if coverage is not None:
            if quantiles is None:
                quantiles = np.array([each.quantile(coverage) for each in self.errors])
            if log_probs is not None:
                found["set"] = class_scores(log_probs) <= quantiles
            else:
                margin = quantiles * scorer.scale(pooled)
                found |= {"lower": pooled.prediction - margin, "upper": pooled.prediction + margin}
        if uncertainty:
            total = scorer.scale(pooled) if scorer.kind == "values" else pooled.total
            found["std" if scorer.task.has_intervals else "entropy"] = total
            found["epistemic"] = pooled.epistemic
            found["novelty_p"] = self.novelty.p_values(scorer.novelty(pooled, distances))
        if abstain is not None:
            found["abstained"] = scorer.risk(pooled, distances) > self.abstaining(abstain).cut
        return found

    @property
    def basis(self) -> str:
        return (
            counted(self.examples, f"{self.split} example")
            + " with unseen inputs" * self.unseen_only
        )

    @property
    def covering_examples(self) -> int:
        """How many of the examples have something to cover. One without labels has not."""
        return self.errors[0].examples

    @property
    def coverage_basis(self) -> str:
        examples = counted(self.covering_examples, f"{self.split} example")
        unseen = " with unseen inputs" if self.unseen_only else ""
        return f"{examples}{self._with_a_label}{unseen}"

    @property
    def _with_a_label(self) -> str:
        return " that have a label" if self.covering_examples < self.examples else ""
