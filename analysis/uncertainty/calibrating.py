"""Fits the scores on validation, calibrates them on test, and measures how they do there."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from operator import itemgetter
from typing import Self

import numpy as np

from analysis.bounds.held_out import HeldOut, Tally
from analysis.curves import roc_auc
from analysis.io.columns import Columns
from analysis.options import Options
from analysis.predictions import Predictions
from analysis.scores import checked_chunks
from analysis.scratch import CHUNK_VALUES, ExampleArrays, slices, take
from analysis.tasks.base import Outcome, Pooled, Task, covered_shares
from analysis.tasks.distributions import class_scores
from analysis.uncertainty.calibration import (
    NEW_CLASS,
    Abstention,
    Calibration,
    Scorer,
)
from analysis.uncertainty.groups import calibrate_groups
from analysis.uncertainty.ranks import RankedScores, examples_needed
from analysis.uncertainty.scale import ErrorScale, fit_scale

LEVELS = (0.8, 0.9, 0.95, 0.99)
_PER_THOUSAND = (*range(1, 10), *range(10, 100, 5), *range(100, 500, 10), *range(500, 1000, 50))
# Outputs this many times as extreme as any on validation come from inputs far out of range.
_EXTREME = 3.0
# Set sizes need whole rows of probabilities, so they are measured on at most so many numbers.
_SET_VALUES = 1 << 22


@dataclass(frozen=True)
class Coverage:
    """How intervals or sets at `level` did, each half of the examples calibrating the other.

    Attributes:
        size: The mean number of classes or labels in a set, or the mean width for each target.
    """

    level: float
    observed: float
    size: list[float]


@dataclass(frozen=True)
class Uncertainty:
    """How the calibration does on the analysed examples.

    Attributes:
        level: The one among those of `coverage` that was asked about.
        abstention: At the fraction that was asked about.
        error_auroc: How well the abstention score tells wrong classes from right ones.
    """

    level: float
    coverage: list[Coverage]
    abstention: Abstention | None
    error_auroc: float | None


@dataclass(frozen=True, eq=False)
class _Rows:
    """`errors` are those of `Task.conformal_scores`."""

    pooled: Pooled
    errors: np.ndarray
    distances: np.ndarray | None

    def select(self, pick_rows: Callable[[np.ndarray], np.ndarray]) -> Self:
        pooled = Pooled(*(pick_rows(getattr(self.pooled, each.name)) for each in fields(Pooled)))
        distances = None if self.distances is None else pick_rows(self.distances)
        return type(self)(pooled, pick_rows(self.errors), distances)

    def scored(self, scorer: Scorer) -> ExampleArrays:
        """[N] `risk` and `novelty`; [N, D] conformal `scores`, and for regression `scales`."""
        found = ExampleArrays(len(self.errors))
        for part in slices(len(self.errors), max(1, CHUNK_VALUES // self.errors.shape[1])):
            own = self.select(itemgetter(part))
            pieces = {
                "risk": scorer.risk(own.pooled, own.distances),
                "novelty": scorer.novelty(own.pooled, own.distances),
                "scores": own.errors,
            }
            if scorer.task.has_intervals:
                scales = scorer.scale(own.pooled)
                pieces |= {"scales": scales, "scores": own.errors / scales}
            found.fill(part, pieces)
        return found


def calibrate(
    predictions: Predictions,
    fit_on: Predictions | np.ndarray | None,
    held_out: HeldOut,
    outcome: Outcome,
    options: Options,
    train: Predictions | None = None,
    columns: Columns | None = None,
) -> tuple[Calibration, Uncertainty, np.ndarray | None]:
    """Calibrates on the `held_out` examples.

    Args:
        fit_on: Other predictions, or positions among these, that fix the scores and the cuts.
        outcome: That of the default predictor, clipped where a range is certified.
        train: All members' outputs on the training examples.
        columns: The model's input columns, for coverage within their segments.

    Returns:
        Also [N, D] which truths are covered at the level asked about, as `Task.covered` has it
        and with NaN for examples not held out; or None if there are too few examples.
    """
    task = predictions.task_class
    fold_size = fit_on.size if isinstance(fit_on, Predictions) else predictions.size
    scorer = Scorer(predictions.kind, len(predictions.names), fold_size, [], None)
    if predictions.fitted_weights is not None:
        scorer = replace(scorer, weights=list(predictions.fitted_weights))
    whole, sampled, sample = _read(predictions, scorer)
    fit = None
    if isinstance(fit_on, Predictions):
        fit = _read(fit_on, scorer)[0]
    elif fit_on is not None:
        fit = whole.select(partial(take, examples=fit_on))
    scorer = _fit_scorer(scorer, fit, whole)
    if scorer.kind == "values" and fold_size == 1 < predictions.size and train is not None:
        # One out-of-fold member has no spread. The cuts need no labels, so train can set them.
        scorer = replace(scorer, across_folds=True)
        fit = _read(train, scorer)[0]

    rows, scored = held_out.rows, whole.scored(scorer)
    scores, risk = scored["scores"], scored["risk"]
    new_classes = predictions.provenance.new_classes
    if new_classes and not task.has_intervals:
        scores[task.scores_of_names(predictions.labels, new_classes)] = NEW_CLASS
    losses = outcome[task.error_loss]
    abstention = []
    if fit is not None:
        cuts = RankedScores.of(fit.scored(scorer)["risk"])
        abstention = _abstention(cuts, risk, losses, held_out, options, task)
    calibration = Calibration(
        split=predictions.split,
        examples=len(held_out.counted),
        confidence=1 - options.delta,
        no_guarantee=held_out.no_guarantee,
        unseen_only=held_out.unseen_only,
        uses_inputs=whole.distances is not None,
        scorer=scorer,
        errors=_ranked_errors(task, scores, held_out, 400),
        novelty=_ranked(scored["novelty"], held_out),
        abstention=abstention,
        groups=calibrate_groups(
            scores, held_out, predictions, columns, options.coverage, options.by
        ),
    )
    coverage, covered = [], None
    quantiles_at, fewest = _from_the_other_half(task, scores, held_out)
    for level in sorted({*LEVELS, options.coverage}):
        if fewest >= examples_needed(level):
            quantiles = quantiles_at(level)
            if scorer.task.has_intervals:
                size = (2 * take(quantiles * scored["scales"], rows).mean(axis=0)).tolist()
            else:
                size = [float((sample <= quantiles[sampled]).sum(axis=1).mean())]
            hits = _covered(quantiles, scores, rows)
            coverage.append(Coverage(level, float(np.nanmean(covered_shares(hits))), size))
            if level == options.coverage:
                covered = hits
    auroc = roc_auc(take(risk, rows), losses[rows]) if losses.dtype == bool else None
    asked = calibration.abstaining(options.abstain) if abstention else None
    return calibration, Uncertainty(options.coverage, coverage, asked, auroc), covered


def _ranked(scores: np.ndarray, held_out: HeldOut) -> RankedScores:
    """Those of [N] scores that are held out."""
    distinct = None if held_out.distinct is None else scores[held_out.distinct]
    return RankedScores.of(take(scores, held_out.rows), distinct=distinct)


def _covered(quantiles: np.ndarray, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[N, D] whether each score is within its quantile. NaN without one, or outside the `rows`."""
    hits = np.full(scores.shape, np.nan, np.float32)
    hits[rows] = ((scores <= quantiles) & (scores != NEW_CLASS))[rows]
    hits[np.isnan(scores)] = np.nan
    return hits


def _ranked_errors(
    task: Task, scores: np.ndarray, held_out: HeldOut, shared: int | None = None
) -> list[RankedScores]:
    """Those of [N, D] scores that are held out. The targets may share so many exact ranks."""
    every, *distinct = (task.calibration_scores(take(scores, rows)) for rows in held_out.samples)
    width = every.shape[1]
    exact = 400 if shared is None else max(20, shared // width)
    return [
        RankedScores.of(every[:, target], exact, distinct[0][:, target] if distinct else None)
        for target in range(width)
    ]


def _read(predictions: Predictions, scorer: Scorer) -> tuple[_Rows, np.ndarray, np.ndarray]:
    """The rows, and for classes the positions of a sample of them with its [n, C] scores."""
    found, samples = ExampleArrays(predictions.examples), []
    # Other votes may name other classes.
    scorer = replace(scorer, classes=len(predictions.names))
    stride = 1 + predictions.examples * scorer.classes // _SET_VALUES
    for part, outputs in checked_chunks(predictions, max(1, CHUNK_VALUES // scorer.classes)):
        pooled, log_probs = scorer.pool(outputs)
        errors = scorer.task.conformal_scores(pooled, log_probs, predictions.labels[part])
        if log_probs is not None:
            samples.append(class_scores(log_probs[-part.start % stride :: stride]))
        found.fill(part, vars(pooled) | {"errors": errors})
    errors, sample = found.pop("errors"), np.concatenate(samples) if samples else np.empty(0)
    rows = _Rows(Pooled(**found), errors, predictions.input_distances)
    return rows, np.arange(0, predictions.examples, stride), sample


def _fit_scorer(scorer: Scorer, fit: _Rows | None, whole: _Rows) -> Scorer:
    if not scorer.task.has_intervals:
        limit = _EXTREME * max(float(fit.pooled.extremity.max()), 1.0) if fit else np.inf
        return replace(scorer, extremity_limit=limit if np.isfinite(limit) else None)
    relative = scorer.task.has_likelihood  # The members give their own spread.
    if fit is None:  # A constant factor cancels in the intervals, so it may come from anywhere.
        levels = np.maximum(np.sqrt((whole.errors**2).mean(axis=0)), 1e-60).tolist()
        scales = [ErrorScale(1.0 if relative else each, relative, None, [], []) for each in levels]
    else:
        columns = zip(fit.pooled.prediction.T, fit.pooled.total.T, fit.errors.T, strict=True)
        scales = [fit_scale(mean, spread, errors, relative) for mean, spread, errors in columns]
    return replace(scorer, scales=scales)


def _abstention(
    cuts: RankedScores,
    risk: np.ndarray,
    losses: np.ndarray,
    held_out: HeldOut,
    options: Options,
    task: Task,
) -> list[Abstention]:
    fractions = sorted({options.abstain, *(each / 1000 for each in _PER_THOUSAND)})
    limits = np.array([min(cuts.quantile(1 - each), cuts.values[0]) for each in fractions])
    # One pass gives every cut's tally: a row counts from the lowest limit that accepts it.
    ascending, places = np.unique(limits, return_inverse=True)
    lowest, size = np.searchsorted(ascending, risk), len(ascending) + 1
    tallies = [
        np.stack([np.bincount(lowest[rows], each, size) for each in (losses[rows], None)], axis=1)
        for rows in held_out.samples
    ]
    found, target_range = [], task.target_range or options.target_range
    for fraction, cut, place in zip(fractions, limits.tolist(), places, strict=True):
        accepted = [Tally(*each[: place + 1].sum(axis=0).tolist()) for each in tallies]
        observed = accepted[0].total / accepted[0].examples if accepted[0].examples else None
        bound = held_out.bound_from(accepted, losses.dtype, options.delta, target_range)
        found.append(Abstention(fraction, cut, int(accepted[-1].examples), observed, bound))
    return found


def _from_the_other_half(
    task: Task, scores: np.ndarray, held_out: HeldOut
) -> tuple[Callable[[float], np.ndarray], int]:
    """For a level, [N, D] each example's quantile in the held-out half that it is not in.

    Also returns how many examples calibrate in the smaller half.
    """
    halves = held_out.halves()
    ranks = [_ranked_errors(task, scores, half) for half in halves]
    in_first = np.zeros((len(scores), 1), bool)
    in_first[halves[0].rows] = True

    def quantiles(level: float) -> np.ndarray:
        of_first, of_second = ([each.quantile(level) for each in half] for half in ranks)
        return np.where(in_first, of_second, of_first)

    return quantiles, min(half[0].examples for half in ranks)
