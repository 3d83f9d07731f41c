"""The settings of a predictor, and the arithmetic of averaging and voting that the tasks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import logsumexp

Rule = Literal["average", "vote"]


@dataclass(frozen=True)
class PredictorSettings:
    """One way of combining the members. Ties go to the lowest class index.

    Attributes:
        task: "classification", "regression" or "multilabel".
        weights: One per member, summing to 1; zero leaves a member out.
        temperature: Divides the log of the averaged probabilities. It never changes the class.
        rule: "average" the probabilities or values, or take a hard "vote".
        floor: Mixes in a uniform guess so that no class gets less than this probability.
        clip: (low, high) that each member's values are held to, before they are averaged.
        gaussian: The outputs are means and then standard deviations, and the means are combined.
        threshold: Of two classes, the second is predicted from this probability up.
        thresholds: Each of several labels is predicted from its own up, in place of over 0.5.
    """

    task: str
    weights: tuple[float, ...]
    temperature: float = 1.0
    rule: Rule = "average"
    floor: float = 0.0
    clip: tuple[float, float] | None = None
    gaussian: bool = False
    threshold: float | None = None
    thresholds: tuple[float, ...] | None = None

    def used(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the weights of the members that have weight."""
        weights = np.array(self.weights)
        if weights.all():
            return outputs, weights
        return outputs[weights > 0], weights[weights > 0]


@dataclass(frozen=True, eq=False)
class Combined:
    """The ensemble's prediction for N examples.

    Attributes:
        prediction: [N] class indices, [N, D] values, or [N, L] 1 for each label that applies.
        log_probabilities: [N, C] or [N, L]; for a vote, of the fractions of the vote. None for
            regression.
        disagreement: [N] weight of the members whose own prediction differs, as a mean over
            several labels; or [N, D] weighted standard deviation of the members' values.
    """

    prediction: np.ndarray
    log_probabilities: np.ndarray | None
    disagreement: np.ndarray

    @property
    def probabilities(self) -> np.ndarray | None:
        return None if self.log_probabilities is None else np.exp(self.log_probabilities)


def count_votes(weights: Sequence[float] | np.ndarray, votes: np.ndarray, classes: int) -> Combined:
    """The weighted vote of [M, N] class indices."""
    fractions = np.zeros((votes.shape[1], classes))
    examples = np.arange(votes.shape[1])
    for weight, member in zip(weights, votes, strict=True):
        fractions[examples, member] += weight
    prediction = fractions.argmax(axis=1)
    log_fractions = np.log(fractions, out=np.full_like(fractions, -np.inf), where=fractions > 0)
    return Combined(prediction, log_fractions, np.array(weights) @ (votes != prediction))


def vote_winners(weights: Sequence[float] | np.ndarray, votes: np.ndarray) -> np.ndarray:
    """[N] classes that the vote picks, counted a slice at a time because C may be large."""
    classes = int(votes.max()) + 1
    step = max(1, (1 << 20) // classes)
    slices = (votes[:, start : start + step] for start in range(0, votes.shape[1], step))
    return np.concatenate([count_votes(weights, part, classes).prediction for part in slices])


def average_values(values: np.ndarray, weights: np.ndarray) -> Combined:
    """The weighted mean and standard deviation of [M, N, D] values."""
    mean = np.tensordot(weights, values, axes=1)
    spread = np.sqrt(np.tensordot(weights, (values - mean) ** 2, axes=1))
    return Combined(mean, None, spread)


def log_mean_probabilities(log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[...] the log of the weighted mean, from [M, ...] logs and positive weights."""
    mean = np.zeros(log_probs.shape[1:])
    term = np.empty_like(mean)
    # Member by member, so that a row's result does not depend on the rows beside it.
    for weight, member in zip(weights, log_probs, strict=True):
        np.exp(member, out=term, dtype=np.float64)
        term *= weight
        mean += term
    underflowed = mean < 1e-300
    with np.errstate(divide="ignore"):
        pooled = np.log(mean)
        if underflowed.any():
            pooled[underflowed] = logsumexp(log_probs[:, underflowed].T + np.log(weights), axis=1)
    return pooled


def floored(log_probabilities: np.ndarray, floor: float, classes: int) -> np.ndarray:
    """ln((1 - classes * floor) * p + floor), whose loss is at most ln(1 / floor)."""
    return np.log((1 - classes * floor) * np.exp(log_probabilities) + floor)
