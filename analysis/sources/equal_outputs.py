"""Finds repeated rows by their equal outputs, where the inputs cannot be compared.

That is so for new examples, for older runs, and for a Dataset, which would take a further epoch.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from analysis.predictions import Predictions
from analysis.provenance import SEEN, Provenance, Repeats

# Relative to the outputs' scale. One input's float32 outputs differ a little between batches.
_TOLERANCE = 1e-5
_DIMENSIONS = 6
_OLDER_WARNING = re.compile(r"([\d,]+) of [\d,]+ test examples have the same inputs as a training")


def find_repeats(splits: Mapping[str, Predictions], warnings: Any) -> Provenance:
    """The test split's provenance with its input ids, or else with the number of its repeats.

    `warnings` are those of run.json, where older runs counted the repeats of training rows.
    """
    found = _OLDER_WARNING.search(str(warnings))
    count = int(found[1].replace(",", "")) if found else 0
    seen = [each for name, each in splits.items() if name != "test"]
    ids = match_outputs(splits["test"], seen) if "train" in splits else None
    test = splits["test"]
    if ids is not None and (ids == SEEN).sum() >= count:
        return replace(test.provenance, input_ids=ids, found_by="outputs")
    counted = Repeats(test.examples, count, 0, "count") if count else None
    return replace(test.provenance, counted_repeats=counted)


def match_outputs(test: Predictions, others: list[Predictions]) -> np.ndarray | None:
    """[N] input ids, SEEN for those among `others`. None if different inputs may match too."""
    from scipy.spatial import KDTree

    if test.kind == "votes" or not others:
        return None
    points = _project(test)
    seen = np.concatenate([_project(each) for each in others])
    spread = float(seen.std(axis=0).max())
    # Members compute standardised targets, or logits of size 1 and up.
    unit = float(others[0].labels.std(axis=0).max()) if test.task == "regression" else 1.0
    radius = _TOLERANCE * max(unit, spread)
    if not spread > 100 * radius:
        return None
    distances, _ = KDTree(np.unique(seen, axis=0)).query(points, distance_upper_bound=10 * radius)
    near_misses = np.isfinite(distances) & (distances > radius)
    if near_misses.sum() > max(3, 0.01 * test.examples):
        return None
    distinct, positions = np.unique(points, axis=0, return_inverse=True)
    _, neighbours = KDTree(distinct).query(distinct, k=16, distance_upper_bound=radius)
    return np.where(distances <= radius, SEEN, neighbours.min(axis=1)[positions.reshape(-1)])


def _project(predictions: Predictions) -> np.ndarray:
    """[N, _DIMENSIONS] random projections of all members' outputs, which keep their scale."""
    width = predictions.size * predictions.width
    directions = np.random.default_rng(0).normal(size=(width, _DIMENSIONS)) / np.sqrt(width)
    points = np.empty((predictions.examples, _DIMENSIONS))
    for part, chunk in predictions.chunks():
        outputs = chunk.swapaxes(0, 1).reshape(-1, width)
        points[part] = np.nan_to_num(outputs, posinf=0, neginf=0) @ directions
    return points
