"""Compares an ensemble's results on new examples with those on its run's test split."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from analysis.explanation.input_drift import ColumnDrift
from analysis.intervals import Difference, unpaired
from analysis.io.progress import progress
from analysis.outcomes import default_outcome
from analysis.predictions import Predictions
from analysis.provenance import SEEN
from analysis.scores import scan
from analysis.tasks.base import covered_shares
from analysis.uncertainty.calibration import Calibration
from analysis.uncertainty.ranks import examples_needed

NOVEL = 0.05
"""An input counts as novel up to this `novelty_p`."""


@dataclass(frozen=True)
class Drift:
    """Each of the `changes` is the new examples' mean minus the stored test examples'.

    Attributes:
        unseen_only: Both sides leave out the inputs of training and validation examples.
        unknown_labels: Further new examples, of classes that the run lacks. They count in `error`.
        level: That of the intervals or sets whose `coverage` is compared.
        changes: The main `loss`; `error`, or for Gaussian members `squared`; `coverage`; and the
            fraction of `novel` inputs. Empty if the run has no test predictions.
        columns: How each input column differs from training's. Empty for an older model.
    """

    examples: int
    stored_examples: int
    unseen_only: bool
    unknown_labels: int
    level: float
    changes: dict[str, Difference]
    columns: list[ColumnDrift] = field(default_factory=list)


def measure_drift(
    new: Predictions, stored: Predictions | None, calibration: Calibration | None, level: float
) -> tuple[Drift, np.ndarray | None]:
    """`calibration` is the one that `predict` uses. Also gives what it covers of each example."""
    unknown_labels = new.provenance.unknown_labels
    if stored is None:
        return Drift(new.examples, 0, False, unknown_labels, level, {}), None
    repeats = new.provenance.repeats
    unseen_only = repeats is not None and repeats.many_seen
    with progress("Comparing with the test split", new.examples + stored.examples) as advance:
        now, then = (_by_example(each, calibration, level, advance) for each in (new, stored))
    covered = now.get("coverage")
    if covered is not None:
        now["coverage"], then["coverage"] = map(covered_shares, (covered, then["coverage"]))
    if unseen_only:
        now, then = _unseen(now, new), _unseen(then, stored)
    if "error" in now:
        now["error"] = np.append(now["error"], np.ones(unknown_labels, bool))
    counts = len(now["loss"]), len(then["loss"])
    changes = {}
    for name in now:
        # An example without labels has no coverage.
        samples = [each[name][~np.isnan(each[name])] for each in (now, then)]
        if all(map(len, samples)):
            changes[name] = unpaired(*samples)
    return Drift(*counts, unseen_only, unknown_labels, level, changes), covered


def _by_example(
    predictions: Predictions,
    calibration: Calibration | None,
    level: float,
    advance: Callable[[int], None],
) -> dict[str, np.ndarray]:
    scores = scan(predictions).scores
    outcome = default_outcome(predictions, scores)
    task = scores.task
    values = {name: outcome[loss] for name, loss in task.compared_losses.items()}
    if task.point_loss != task.loss:
        values[task.point_loss] = outcome[task.point_loss]
    if calibration is not None:
        values |= _assessed(predictions, calibration, level, advance)
    return values


def _unseen(values: dict[str, np.ndarray], predictions: Predictions) -> dict[str, np.ndarray]:
    ids = predictions.provenance.input_ids
    return values if ids is None else {name: each[ids != SEEN] for name, each in values.items()}


def _assessed(
    predictions: Predictions, calibration: Calibration, level: float, advance: Callable[[int], None]
) -> dict[str, np.ndarray]:
    """[N, D] which of each example's truths `predict` covers, and [N] whether it is novel."""
    distances, covered, novel = predictions.input_distances, [], []
    for part, chunk in predictions.chunks():
        own = None if distances is None else distances[part]
        found, labels = calibration.assess(chunk, own, level, True, None), predictions.labels[part]
        novel.append(found["novelty_p"] <= NOVEL)
        covered.append(predictions.task_class.covered(found, labels))
        advance(len(labels))
    found = {}
    if calibration.covering_examples >= examples_needed(level):
        found["coverage"] = np.concatenate(covered)
    if calibration.examples >= examples_needed(1 - NOVEL):
        found["novel"] = np.concatenate(novel)
    return found
