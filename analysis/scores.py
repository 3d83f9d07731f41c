"""One checked pass over the predictions, keeping a few numbers per member and example.

Those lie on disk when they are many, so whatever is computed from them goes block by block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import entr, logsumexp

from analysis import decomposition
from analysis.io.errors import InputError
from analysis.predictions import CHUNK_VALUES, Predictions
from analysis.predictor import Predictor
from analysis.scratch import ExampleArrays, require_room_to_analyse, slices, take

# What a true-class probability of exactly 0 counts as, so that cross-entropy stays finite.
ZERO_PROBABILITY = 1e-12
# Rows further than this from summing to 1 are refused; nearer ones were rounded on saving.
SUM_TOLERANCE = 0.03
LARGEST_VALUE = 1e60
_LOSSES = {"votes": "zero_one", "values": "squared", "gaussian": "nll"}


@dataclass(frozen=True, eq=False)
class Scores:
    """What the losses depend on.

    Attributes:
        loss: The main loss: "cross_entropy", "zero_one" (only votes are known), "squared", or
            "nll" for Gaussian members.
        labels: [N] class indices or [N, D] targets.
        predictions: [M, N] each member's top class, or [M, N, D] its values or means.
        true_logs: [M, N] log-probabilities of the true class, or log densities of the targets;
            [M, 0] without either.
    """

    loss: str
    labels: np.ndarray
    predictions: np.ndarray
    true_logs: np.ndarray

    @property
    def size(self) -> int:
        return len(self.predictions)

    @property
    def examples(self) -> int:
        return len(self.labels)

    @property
    def uniform(self) -> np.ndarray:
        return np.full(self.size, 1 / self.size)

    @property
    def is_regression(self) -> bool:
        return self.loss in ("squared", "nll")

    @property
    def has_likelihood(self) -> bool:
        return self.loss in ("cross_entropy", "nll")

    @property
    def of_means(self) -> Self:
        """Gaussian members as if they gave only their means. Others stay as they are."""
        return replace(self, loss="squared") if self.loss == "nll" else self

    @property
    def errors(self) -> np.ndarray:
        """[M, N] whether each member is wrong, or [M, N, D] by how much."""
        return (
            self.predictions - self.labels
            if self.is_regression
            else self.predictions != self.labels
        )

    def take(self, examples: np.ndarray) -> Self:
        true_logs = take(self.true_logs, examples, 1) if self.true_logs.size else self.true_logs
        predictions = take(self.predictions, examples, 1)
        return type(self)(self.loss, take(self.labels, examples), predictions, true_logs)

    def blocks(self) -> Iterator[tuple[slice, Self]]:
        """Yields (which examples, their scores), few enough for [M, n] temporaries."""
        step = max(1, CHUNK_VALUES // self.predictions[:, :1].size)
        for part in slices(self.examples, step):
            parts = self.labels[part], self.predictions[:, part], self.true_logs[:, part]
            yield part, type(self)(self.loss, *parts)

    def average(self, mean_of: Callable[[Self], np.ndarray]) -> np.ndarray:
        """A mean over all examples, from a function that gives that of a block."""
        shares = (block.examples / self.examples * mean_of(block) for _, block in self.blocks())
        return np.asarray(sum(shares))

    def collect(self, values_of: Callable[[Self], np.ndarray], axis: int = 0) -> np.ndarray:
        """Values for all examples, from a function that gives a block's along `axis`."""
        found = ExampleArrays(self.examples, axis)
        for part, block in self.blocks():
            found.fill(part, {"values": values_of(block)})
        return found["values"]

    def features(self) -> np.ndarray:
        """The f whose variance over members is the main loss's diversity, one row per member."""
        if self.has_likelihood:
            return decomposition.cross_entropy_features(self.true_logs)
        return self.errors.reshape(self.size, -1).astype(np.float64)

    def example_losses(self, members: np.ndarray) -> np.ndarray:
        """[N] main losses of the equally weighted ensemble of the members at these positions."""
        return self.collect(lambda block: block._example_losses(members))

    def _example_losses(self, members: np.ndarray) -> np.ndarray:
        if self.has_likelihood:
            return np.log(len(members)) - logsumexp(self.true_logs[members], axis=0)
        if self.loss == "squared":
            return ((self.predictions[members].mean(axis=0) - self.labels) ** 2).mean(axis=1)
        rho = np.full(len(members), 1 / len(members))
        voter = Predictor("classification", tuple(rho), rule="vote")
        winners = decomposition.vote_winners(voter, self.predictions[members])
        return (winners != self.labels).astype(np.float64)

    def constant_loss(self, loss: str) -> float:
        return constant_loss(self.labels, loss)

    def pairwise_diversity(self) -> np.ndarray:
        """[M, M] that of the main loss's features."""
        return self.average(lambda block: decomposition.pairwise_diversity(block.features()))

    def gram(self) -> np.ndarray:
        """[M, M] mean products of the members' features."""

        def of_block(block: Scores) -> np.ndarray:
            features = block.features()
            return features @ features.T / features.shape[1]

        return self.average(of_block)

    def decompose(
        self, rho: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, decomposition.Decomposition]:
        """Every loss that applies, the main one first. `weights` are the examples'."""
        parts, examples = [], []
        for part, block in self.blocks():
            own = None if weights is None else weights[part]
            count = block.examples if own is None else float(own.sum())
            if count:
                parts.append(block._decompose(rho, own))
                examples.append(count)
        return {
            loss: decomposition.joined([part[loss] for part in parts], examples)
            for loss in parts[0]
        }

    def _decompose(
        self, rho: np.ndarray, weights: np.ndarray | None
    ) -> dict[str, decomposition.Decomposition]:
        losses = {}
        if self.has_likelihood:
            losses[self.loss] = decomposition.cross_entropy(
                self.true_logs, rho, self.is_regression, weights
            )
        if self.is_regression:
            losses["squared"] = decomposition.squared(self.errors, rho, weights)
        else:
            losses["zero_one"] = decomposition.zero_one(self.predictions, self.labels, rho, weights)
        return losses


def constant_loss(labels: np.ndarray, loss: str) -> float:
    """The loss of the best prediction that ignores the input."""
    if loss == "squared":
        return float(labels.var(axis=0).mean())
    fractions = np.bincount(labels) / len(labels)
    return float(entr(fractions).sum() if loss == "cross_entropy" else 1 - fractions.max())


@dataclass(eq=False)
class Scan:
    """The scores, and what else the pass learned from the members' probabilities.

    Attributes:
        statistics: "confidence", "brier" and "entropy", or Gaussian members' "variance", each
            [M, N].
        kept: [M, n, C] log-probabilities of the examples that were asked for.
        zeros: How many true-class probabilities were exactly 0.
        rescaled: How many rows had to be rescaled to sum to 1.
    """

    scores: Scores
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    kept: np.ndarray | None = None
    zeros: int = 0
    rescaled: int = 0


def scan(predictions: Predictions, keep: np.ndarray | None = None) -> Scan:
    """Checks and summarises the predictions; `keep` is a sorted array of example positions."""
    require_room_to_analyse(predictions.examples)
    _check_labels(predictions)
    size, labels = predictions.size, predictions.labels
    found, kept = ExampleArrays(predictions.examples, axis=1), None
    zeros = rescaled = 0
    has_probabilities = predictions.kind in ("probs", "log_probs")
    if keep is not None and has_probabilities:
        kept = np.empty((size, len(keep), len(predictions.names)))
    for part, chunk in predictions.chunks():
        if not has_probabilities:
            found.fill(part, _of_outputs(chunk, predictions, part))
            continue
        logs, probs, count = probabilities(chunk, predictions, part.start)
        votes, true_logs = logs.argmax(axis=2), pick(logs, labels[part])
        rescaled += count
        zeros += int(np.isneginf(true_logs).sum())
        described = describe(logs, probs, votes, labels[part])
        found.fill(part, {name: each.astype(np.float32) for name, each in described.items()})
        found.fill(
            part, {"predictions": votes.astype(np.int32), "true_logs": finite_logs(true_logs)}
        )
        if keep is not None and kept is not None:
            first, last = np.searchsorted(keep, [part.start, part.stop])
            kept[:, first:last] = logs[:, keep[first:last] - part.start]
    loss = _LOSSES.get(predictions.kind, "cross_entropy")
    true_logs = found.pop("true_logs", np.empty((size, 0)))
    scores = Scores(loss, labels, found.pop("predictions"), true_logs)
    return Scan(scores, dict(found), kept, zeros, rescaled)


def _of_outputs(chunk: np.ndarray, predictions: Predictions, part: slice) -> dict[str, np.ndarray]:
    """What the scan keeps of votes, values or Gaussians."""
    _refuse(~(np.abs(chunk) < LARGEST_VALUE), "is NaN, infinite or huge", predictions, part.start)
    if predictions.kind == "values":
        return {"predictions": chunk.astype(np.float64)}
    if predictions.kind == "votes":
        classes = len(predictions.names)
        outside = (chunk < 0) | (chunk >= classes) | (chunk % 1 != 0)
        _refuse(outside, f"is not a class index from 0 to {classes - 1}", predictions, part.start)
        return {"predictions": chunk.astype(np.int32)}
    means, stds = np.split(chunk.astype(np.float64), 2, axis=2)
    too_narrow = stds < 1 / LARGEST_VALUE
    _refuse(too_narrow, "has a standard deviation of 0 or less", predictions, part.start)
    squares = np.minimum(((predictions.labels[part] - means) / stds) ** 2, LARGEST_VALUE)
    true_logs = -(squares / 2 + np.log(stds) + np.log(2 * np.pi) / 2).sum(axis=2)
    return {"predictions": means, "true_logs": true_logs, "variance": (stds**2).mean(axis=2)}


def probabilities(
    chunk: np.ndarray, predictions: Predictions, start: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Checked float64 log-probabilities and probabilities, and how many rows were rescaled."""
    chunk = chunk.astype(np.float64)
    with np.errstate(all="ignore"):
        logs, probs = (
            (np.log(chunk), chunk) if predictions.kind == "probs" else (chunk, np.exp(chunk))
        )
        totals = np.einsum("mnc->mn", probs)
    drift = np.abs(totals - 1)
    if not (drift.max() <= SUM_TOLERANCE and probs.min() >= 0):
        _refuse(np.isnan(chunk), "is NaN", predictions, start)
        _refuse(np.isposinf(chunk), "is infinite", predictions, start)
        hint = "Are these logits? Name the array `logits`, or pass --kind logits"
        _refuse(probs < 0, f"has a negative probability. {hint}", predictions, start)
        off = drift > SUM_TOLERANCE
        _refuse(off, f"sums to {totals[off][0]:.4g}, not 1. {hint}", predictions, start)
    rounded = drift > 1e-5
    if rounded.any():
        probs[rounded] /= totals[rounded][:, None]
        logs[rounded] -= np.log(totals[rounded])[:, None]
    return logs, probs, int(rounded.sum())


def pick(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """values[..., n, classes[..., n]]."""
    index = np.broadcast_to(classes, values.shape[:-1])[..., None]
    return np.take_along_axis(values, index, axis=-1)[..., 0]


def finite_logs(true_logs: np.ndarray) -> np.ndarray:
    return np.where(
        np.isneginf(true_logs), np.log(ZERO_PROBABILITY), np.clip(true_logs, -LARGEST_VALUE, 0)
    )


def describe(
    logs: np.ndarray, probs: np.ndarray, top: np.ndarray, labels: np.ndarray
) -> dict[str, np.ndarray]:
    """Confidence, Brier score and entropy of each distribution along the last axis."""
    return {
        "confidence": pick(probs, top),
        "brier": np.einsum("...c,...c->...", probs, probs) - 2 * pick(probs, labels) + 1,
        "entropy": -np.einsum("...c,...c->...", probs, np.maximum(logs, -1e3)),
    }


def _refuse(wrong: np.ndarray, problem: str, predictions: Predictions, start: int = 0) -> None:
    if wrong.any():
        member, example = np.unravel_index(wrong.argmax(), wrong.shape)[:2]
        raise InputError(
            f"The prediction of member {predictions.members[member]!r} for example "
            f"{start + example} (counting from 0) {problem}."
        )


def _check_labels(predictions: Predictions) -> None:
    labels, classes = predictions.labels, len(predictions.names)
    if not len(labels):
        raise InputError("The predictions hold no examples.")
    unusable = ~(np.abs(labels) < LARGEST_VALUE)
    if unusable.any():
        raise InputError(
            f"The label of example {np.argwhere(unusable)[0, 0]} (counting from 0) is NaN, "
            "infinite or huge."
        )
    if predictions.task == "regression":
        return
    if labels.dtype.kind not in "iu":
        raise InputError(f"Labels must be class indices, but they are {labels.dtype}.")
    low, high = labels.min(), labels.max()
    if low >= 1 and high == classes:
        raise InputError(
            f"Labels run from {low} to {high} for {classes} classes, so they seem to start at 1. "
            "Subtract 1: classes are counted from 0."
        )
    if low < 0 or high >= classes:
        raise InputError(
            f"Label {low if low < 0 else high} is out of range: the predictions have {classes} "
            f"classes, 0 to {classes - 1}."
        )
