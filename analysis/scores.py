"""One checked pass over the predictions, keeping a few numbers per member and example.

Those lie on disk when they are many, so whatever is computed from them goes block by block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import logsumexp

from analysis import decomposition
from analysis.io.errors import InputError
from analysis.predictions import Predictions
from analysis.predictor import Predictor
from analysis.scratch import CHUNK_VALUES, ExampleArrays, require_room_to_analyse, slices, take
from analysis.tasks.base import LARGEST_VALUE, Task


@dataclass(frozen=True, eq=False)
class Scores:
    """What the losses depend on.

    Attributes:
        labels: [N] class indices, [N, D] targets or [N, L] labels.
        predictions: [M, N] each member's top class, [M, N, D] its values or means, or [M, N, L]
            whether it predicts each label.
        true_logs: [M, N] log-probabilities of the true class, or log densities of the targets;
            [M, N, L] those of each label's true value; [M, 0] without any.
    """

    task: Task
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
    def loss(self) -> str:
        return self.task.loss

    @property
    def of_means(self) -> Self:
        """Gaussian members as if they gave only their means. Others stay as they are."""
        return replace(self, task=self.task.of_means)

    @property
    def errors(self) -> np.ndarray:
        """Whether each member is wrong, or by how much, in the shape of `predictions`."""
        return self.task.errors(self.predictions, self.labels)

    @property
    def flat_logs(self) -> np.ndarray:
        """[M, N * L] `true_logs`, whose mean is the same as that of the examples' means."""
        return self.true_logs.reshape(self.size, -1)

    def take(self, examples: np.ndarray) -> Self:
        true_logs = take(self.true_logs, examples, 1) if self.true_logs.size else self.true_logs
        predictions = take(self.predictions, examples, 1)
        return type(self)(self.task, take(self.labels, examples), predictions, true_logs)

    def blocks(self) -> Iterator[tuple[slice, Self]]:
        """Yields (which examples, their scores), few enough for [M, n] temporaries."""
        step = max(1, CHUNK_VALUES // self.predictions[:, :1].size)
        for part in slices(self.examples, step):
            parts = self.labels[part], self.predictions[:, part], self.true_logs[:, part]
            yield part, type(self)(self.task, *parts)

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
        if self.task.has_likelihood:
            return decomposition.cross_entropy_features(self.flat_logs)
        return self.errors.reshape(self.size, -1).astype(np.float64)

    def diversities(self, rho: np.ndarray) -> np.ndarray:
        """The members' weighted variance in each column of `features`."""
        features = self.features()
        return rho @ (features - rho @ features) ** 2

    def example_losses(self, members: np.ndarray) -> np.ndarray:
        """[N] main losses of the equally weighted ensemble of the members at these positions."""
        return self.collect(lambda block: block._example_losses(members))

    def _example_losses(self, members: np.ndarray) -> np.ndarray:
        if self.task.has_likelihood:
            losses = np.log(len(members)) - logsumexp(self.true_logs[members], axis=0)
            return self.by_example(losses)
        predictor = Predictor.uniform(self.task.name, len(members))
        outcome = self.task.outcome_of_scores(
            predictor, self.predictions[members], self.true_logs, self.labels
        )
        return outcome[self.loss].astype(np.float64)

    def by_example(self, values: np.ndarray) -> np.ndarray:
        """[N] means of values that each example has equally many of, in the examples' order."""
        return values.reshape(self.examples, -1).mean(axis=1)

    def constant_loss(self, loss: str) -> float:
        return self.task.constant_loss(self.labels, loss)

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
                arrays = block.predictions, block.true_logs, block.labels
                parts.append(self.task.decompose(*arrays, rho, own))
                examples.append(count)
        return {
            loss: decomposition.joined([part[loss] for part in parts], examples)
            for loss in parts[0]
        }


@dataclass(eq=False)
class Scan:
    """The scores, and what else the pass learned from the members' probabilities.

    Attributes:
        statistics: "confidence", "brier" and "entropy", or Gaussian members' "variance", each
            [M, N].
        kept: [M, n, C] log-probabilities or [M, n, L] logits of the examples that were asked for.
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
    task, size, names = predictions.task_class, predictions.size, predictions.names
    require_room_to_analyse(predictions.examples, task.label_width(names))
    _check_labels(predictions)
    found, kept = ExampleArrays(predictions.examples, axis=1), None
    zeros = rescaled = 0
    if keep is not None and task.has_probabilities:
        kept = np.empty((size, len(keep), len(names)))
    for part, chunk in predictions.chunks():
        refuse = partial(_refuse, predictions, part.start)
        scanned = task.scan(chunk, predictions.labels[part], names, refuse)
        found.fill(part, scanned.arrays)
        rescaled += scanned.rescaled
        zeros += scanned.zeros
        if keep is not None and kept is not None:
            first, last = np.searchsorted(keep, [part.start, part.stop])
            kept[:, first:last] = scanned.outputs[:, keep[first:last] - part.start]
    true_logs = found.pop("true_logs", np.empty((size, 0)))
    scores = Scores(task, predictions.labels, found.pop("predictions"), true_logs)
    return Scan(scores, dict(found), kept, zeros, rescaled)


def checked_chunks(
    predictions: Predictions, most: int = CHUNK_VALUES
) -> Iterator[tuple[slice, np.ndarray]]:
    """`Predictions.chunks`, with the outputs as predictors take them."""
    for part, chunk in predictions.chunks(most):
        yield part, predictions.task_class.read(chunk, partial(_refuse, predictions, part.start))


def _refuse(predictions: Predictions, start: int, wrong: np.ndarray, problem: str) -> None:
    if wrong.any():
        member, example = np.unravel_index(wrong.argmax(), wrong.shape)[:2]
        raise InputError(
            f"The prediction of member {predictions.members[member]!r} for example "
            f"{start + example} (counting from 0) {problem}."
        )


def _check_labels(predictions: Predictions) -> None:
    labels = predictions.labels
    if not len(labels):
        raise InputError("The predictions hold no examples.")
    unusable = ~(np.abs(labels) < LARGEST_VALUE)
    if unusable.any():
        raise InputError(
            f"The label of example {np.argwhere(unusable)[0, 0]} (counting from 0) is NaN, "
            "infinite or huge."
        )
    predictions.task_class.check_labels(labels, predictions.names)
