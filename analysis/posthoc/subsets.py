"""The loss of equally weighted subsets: who matters, how few will do, and what more would bring."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from analysis.scores import Scores
from analysis.scratch import slices

# Takes [S, M] booleans, a row per subset, and returns their [S] main losses.
SubsetLosses = Callable[[np.ndarray], np.ndarray]

EXHAUSTIVE_SUBSETS = 300  # Per size; enough to try every subset of up to 10 members.
CURVE_SUBSETS = 70
CURVE_SIZES = 12
_MARGIN = 1.645  # Standard errors: a one-sided 95% test.
_BLOCK_VALUES = 1 << 21


@dataclass(frozen=True)
class Forecast:
    """limit + slope / size, and its `loss` at some larger `sizes`."""

    limit: float
    slope: float
    sizes: list[int]
    loss: list[float]


@dataclass(frozen=True)
class SizeCurve:
    """Mean, lowest and highest loss over the subsets of each size, and the forecast beyond."""

    sizes: list[int]
    mean: list[float]
    lowest: list[float]
    highest: list[float]
    forecast: Forecast | None


def subset_losses(scores: Scores) -> SubsetLosses:
    if scores.task.has_likelihood:
        return _cross_entropy(scores)
    return _squared(scores) if scores.loss == "squared" else _zero_one(scores)


def leave_one_out(losses: SubsetLosses, size: int) -> list[float] | None:
    """How much the loss rises without each member; negative where the member does harm."""
    if size == 1:
        return None
    return (losses(~np.eye(size, dtype=bool)) - losses(np.ones((1, size), bool))).tolist()


def smallest_subset(
    scores: Scores, losses: SubsetLosses, tolerance: float
) -> tuple[np.ndarray, bool]:
    """The fewest members whose loss is at most (1 + tolerance) times that of all.

    The best of many subsets looks better than it is, so it must pass by a margin of its own noise.

    Returns:
        [M] booleans, and whether the best subset of each size was found among all. Where there
        are too many, the best subset so far grows by one member at a time.
    """
    size = scores.size
    everyone = np.ones(size, bool)
    allowed = scores.example_losses(np.arange(size))
    # A change of unit shifts the NLL of a density, so there the tolerance is in nats.
    allowed = allowed + (tolerance + 1e-9) * (1 if scores.loss == "nll" else allowed)
    best, exhaustive = ~everyone, True
    for count in range(1, size):
        if math.comb(size, count) <= EXHAUSTIVE_SUBSETS:
            masks = _masks(combinations(range(size), count), size)
        else:
            masks, exhaustive = (best | np.eye(size, dtype=bool))[~best], False
        found = losses(masks)
        best = masks[found.argmin()]
        if found.min() <= allowed.mean():
            excess = scores.example_losses(np.flatnonzero(best)) - allowed
            if excess.mean() + _MARGIN * excess.std(ddof=1) / np.sqrt(len(excess)) <= 0:
                return best, exhaustive
    return everyone, exhaustive


def size_curve(losses: SubsetLosses, size: int, least: float = 0.0) -> SizeCurve:
    spaced = np.geomspace(1, size, CURVE_SIZES).round() if size > CURVE_SIZES else range(1, size)
    sizes = sorted({int(count) for count in spaced} | {size})
    rng = np.random.default_rng(0)
    found = [losses(_balanced_masks(size, count, rng)) for count in sizes]
    means = [float(each.mean()) for each in found]
    lowest, highest = [float(each.min()) for each in found], [float(each.max()) for each in found]
    return SizeCurve(sizes, means, lowest, highest, forecast(sizes, means, least))


def forecast(sizes: list[int], means: list[float], least: float) -> Forecast | None:
    """Extends the curve as limit + slope / size, which is exact for squared loss.

    The line passes through the whole ensemble's loss, and its slope is fitted on the larger half
    of the sizes, where higher powers of 1 / size matter least. None for one member, or when the
    limit is below the `least` possible loss: such members are not like independent draws.
    """
    size = sizes[-1]
    if size == 1:
        return None
    larger = np.array(sizes) >= size // 2
    steps = 1 / np.array(sizes)[larger] - 1 / size
    slope = float(steps @ (np.array(means)[larger] - means[-1]) / (steps @ steps))
    limit = means[-1] - slope / size
    if limit < least:
        return None
    further = [size * factor for factor in (2, 4, 8)]
    return Forecast(limit, slope, further, [limit + slope / count for count in further])


def _masks(subsets: Iterable[Iterable[int]], size: int) -> np.ndarray:
    members = np.array([list(subset) for subset in subsets])
    masks = np.zeros((len(members), size), bool)
    np.put_along_axis(masks, members, True, axis=1)
    return masks


def _balanced_masks(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Every subset of `count` members, or a sample that uses each member equally often."""
    if math.comb(size, count) <= CURVE_SUBSETS:
        return _masks(combinations(range(size), count), size)
    windows = np.add.outer(np.arange(size), np.arange(count)) % size
    rounds = max(1, CURVE_SUBSETS // size)
    return _masks(np.concatenate([rng.permutation(size)[windows] for _ in range(rounds)]), size)


def _squared(scores: Scores) -> SubsetLosses:
    gram = scores.gram()

    def losses(masks: np.ndarray) -> np.ndarray:
        weights = masks / masks.sum(axis=1, keepdims=True)
        return np.maximum(((weights @ gram) * weights).sum(axis=1), 0)

    return losses


def _cross_entropy(scores: Scores) -> SubsetLosses:
    logs, count = scores.flat_logs, scores.flat_logs.shape[1]
    peak = scores.collect(lambda block: block.true_logs.max(axis=0)).reshape(count)
    scaled = scores.collect(lambda block: np.exp(block.true_logs - block.true_logs.max(0)), axis=1)
    scaled = scaled.reshape(logs.shape)

    def losses(masks: np.ndarray) -> np.ndarray:
        totals = np.zeros(len(masks))
        step = max(1, _BLOCK_VALUES // len(masks))
        for start in range(0, count, step):
            sums = masks.astype(np.float64) @ scaled[:, start : start + step]
            pooled = np.log(np.maximum(sums, 1e-300))
            if sums.min() < 1e-300:  # A whole subset far below the best member: redo it in logs.
                subset, example = np.nonzero(sums < 1e-300)
                relative = (logs[:, start + example] - peak[start + example]).T
                chosen = np.where(masks[subset], relative, -np.inf)
                pooled[subset, example] = np.logaddexp.reduce(chosen, axis=1)
            totals += pooled.sum(axis=1)
        means = np.log(masks.sum(axis=1)) - peak.mean() - totals / count
        return np.maximum(means, scores.task.least_loss)

    return losses


def _zero_one(scores: Scores) -> SubsetLosses:
    wrong_members = scores.collect(lambda block: block.errors.sum(axis=0))
    all_wrong = int((wrong_members == scores.size).sum())
    contested = np.flatnonzero((wrong_members > 0) & (wrong_members < scores.size))
    if not len(contested):
        return lambda masks: np.full(len(masks), all_wrong / scores.examples)
    table = scores.take(contested).collect(_renumbered, axis=1)
    ranks, truth = table[:-1], table[-1]
    width = int(ranks.max()) + 1

    def losses(masks: np.ndarray) -> np.ndarray:
        wrong = np.full(len(masks), all_wrong)
        step = max(1, _BLOCK_VALUES // (max(masks.shape) * width))
        for part in slices(len(truth), step):
            one_hot = ranks[:, part, None] == np.arange(width)
            counts = np.tensordot(masks.astype(np.float32), one_hot.astype(np.float32), axes=1)
            wrong += (counts.argmax(axis=2) != truth[part]).sum(axis=1)
        return wrong / scores.examples

    return losses


def _renumbered(scores: Scores) -> np.ndarray:
    """[M + 1, n] the votes and then the label, with each example's classes as 0, 1, ... in order.

    Ties fall the same way, and counting votes becomes a small matrix product however many
    classes there are.
    """
    votes = scores.predictions
    order = votes.argsort(axis=0)
    ordered = np.take_along_axis(votes, order, axis=0)
    is_new = np.diff(ordered, axis=0, prepend=ordered[:1]) > 0
    ranks = np.empty_like(votes)
    np.put_along_axis(ranks, order, is_new.cumsum(axis=0), 0)
    return np.vstack([ranks, np.where(votes == scores.labels, ranks, -1).max(axis=0)])
