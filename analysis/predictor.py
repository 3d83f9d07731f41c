"""Turns members' outputs into one prediction. Certificates and `predict` both run this code."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from scipy.special import log_softmax, logsumexp

from analysis.io.errors import InputError
from analysis.io.run_folder import ANALYSIS_FILE

ANALYSIS_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Combined:
    """The ensemble's prediction for N examples.

    Attributes:
        prediction: [N] class indices, or [N, D] values.
        log_probabilities: [N, C]; for a vote, of the fractions of the vote. None for regression.
        disagreement: [N] weight of the members whose top class is not the prediction,
            or [N, D] weighted standard deviation of the members' values.
    """

    prediction: np.ndarray
    log_probabilities: np.ndarray | None
    disagreement: np.ndarray

    @property
    def probabilities(self) -> np.ndarray | None:
        return None if self.log_probabilities is None else np.exp(self.log_probabilities)


@dataclass(frozen=True)
class Predictor:
    """One way of combining the members. Ties go to the lowest class index.

    Attributes:
        task: "classification" or "regression".
        weights: One per member, summing to 1; zero leaves a member out.
        temperature: Divides the log of the averaged probabilities. It never changes the class.
        rule: "average" the probabilities or values, or take a hard "vote".
        floor: Mixes in a uniform guess so that no class gets less than this probability.
        clip: (low, high) that each member's values are held to, before they are averaged.
        gaussian: The outputs are means and then standard deviations, and the means are combined.
        threshold: Of two classes, the second is predicted from this probability up.
    """

    task: Literal["classification", "regression"]
    weights: tuple[float, ...]
    temperature: float = 1.0
    rule: Literal["average", "vote"] = "average"
    floor: float = 0.0
    clip: tuple[float, float] | None = None
    gaussian: bool = False
    threshold: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", tuple(float(weight) for weight in self.weights))
        if self.clip is not None:
            low, high = self.clip
            object.__setattr__(self, "clip", (float(low), float(high)))
        if self.task not in ("classification", "regression"):
            raise InputError(f"task is {self.task!r}, not classification or regression.")
        if self.rule != "average" and (self.rule, self.task) != ("vote", "classification"):
            raise InputError(f"rule is {self.rule!r}, which {self.task} does not have.")
        if not (abs(sum(self.weights) - 1) < 1e-6 and min(self.weights) >= 0):
            raise InputError("Member weights must be non-negative and sum to 1.")
        if not (0 < self.temperature < np.inf and 0 <= self.floor < 1):
            raise InputError("The temperature must be positive, and the floor in [0, 1).")

    @classmethod
    def uniform(cls, task: Literal["classification", "regression"], size: int) -> Self:
        """The plain average of `size` members."""
        return cls(task, (1 / size,) * size)

    def combine(self, outputs: np.ndarray) -> Combined:
        """Combines [M, N, C] log-probabilities or [M, N, D] values, in float64."""
        outputs = np.asarray(outputs)
        if outputs.ndim != 3 or len(outputs) != len(self.weights):
            raise InputError(
                f"Expected outputs of shape [{len(self.weights)} members, examples, classes or "
                f"targets], but got {list(outputs.shape)}."
            )
        if self.rule == "vote":
            return self.count_votes(outputs.argmax(axis=2), outputs.shape[2])
        weights = np.array(self.weights)
        if not weights.all():
            outputs, weights = outputs[weights > 0], weights[weights > 0]
        if self.task == "regression":
            outputs = np.split(outputs, 2, axis=2)[0] if self.gaussian else outputs
            return self._average_values(outputs.astype(np.float64, copy=False), weights)
        pooled = _log_mean_probabilities(outputs, weights)
        prediction = pooled.argmax(axis=1)
        if self.threshold is not None:
            prediction = (np.exp(pooled[:, 1]) >= self.threshold).astype(np.int64)
        if self.temperature != 1:
            pooled = log_softmax(pooled / self.temperature, axis=1)
        if self.floor:
            pooled = floored(pooled, self.floor, pooled.shape[1])
        return Combined(prediction, pooled, weights @ (outputs.argmax(axis=2) != prediction))

    def count_votes(self, votes: np.ndarray, classes: int) -> Combined:
        """The weighted vote of [M, N] class indices."""
        fractions = np.zeros((votes.shape[1], classes))
        examples = np.arange(votes.shape[1])
        for weight, member in zip(self.weights, votes, strict=True):
            fractions[examples, member] += weight
        prediction = fractions.argmax(axis=1)
        log_fractions = np.log(fractions, out=np.full_like(fractions, -np.inf), where=fractions > 0)
        return Combined(prediction, log_fractions, np.array(self.weights) @ (votes != prediction))

    def repeated(self, size: int) -> Self:
        """The same for `size` members, which are several folds of members like these."""
        folds = size // len(self.weights)
        return replace(self, weights=tuple(weight / folds for weight in self.weights) * folds)

    def to_dict(self) -> dict[str, Any]:
        clip = None if self.clip is None else list(self.clip)
        values = {**asdict(self), "weights": list(self.weights), "clip": clip}
        # Left out where unused, so that older versions still read the predictor.
        return {
            key: each
            for key, each in values.items()
            if each or key not in ("gaussian", "threshold")
        }

    def _average_values(self, values: np.ndarray, weights: np.ndarray) -> Combined:
        if self.clip is not None:
            values = np.clip(values, *self.clip)
        mean = np.tensordot(weights, values, axes=1)
        spread = np.sqrt(np.tensordot(weights, (values - mean) ** 2, axes=1))
        return Combined(mean, None, spread)


def floored(log_probabilities: np.ndarray, floor: float, classes: int) -> np.ndarray:
    """ln((1 - classes * floor) * p + floor), whose loss is at most ln(1 / floor)."""
    return np.log((1 - classes * floor) * np.exp(log_probabilities) + floor)


def _log_mean_probabilities(log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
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


@contextmanager
def stored_analysis(run_folder: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Reads the run's analysis.json. Whatever the block misses in it counts as damage."""
    path = Path(run_folder) / ANALYSIS_FILE
    remedy = f"Run `ensemblage analyze {run_folder} --save` to write it."
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format"] > ANALYSIS_FORMAT:
            raise InputError(
                f"{path} has format {stored['format']}, and this version reads up to "
                f"{ANALYSIS_FORMAT}. Upgrade ensemblage."
            )
        yield stored
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"There is no {path}. {remedy}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). {remedy}") from error


def named_predictor(analysis: dict[str, Any], name: str) -> Predictor:
    if name not in (predictors := analysis["predictors"]):
        raise InputError(f"There is no predictor {name!r}. There are: {', '.join(predictors)}.")
    return Predictor(**predictors[name])
