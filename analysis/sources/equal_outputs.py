"""Finds repeated rows by their equal outputs, where the inputs cannot be compared.

That is so for new examples, for older runs, and for a Dataset, which would take a further epoch.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from analysis.io.memory import require_memory
from analysis.predictions import Predictions
from analysis.provenance import SEEN, Provenance, Repeats
from analysis.scratch import slices

# Relative to the outputs' scale. One input's float32 outputs differ a little between batches.
_TOLERANCE = 1e-5
_DIMENSIONS = 6
_BYTES_PER_POINT, _POINTS_PER_QUERY = 240, 1 << 16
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

    found = _among(test, others)
    if found is None:
        return None
    is_seen, radius = found
    what = f"Finding the repeats among {test.examples:,} examples"
    require_memory(test.examples * _BYTES_PER_POINT, what, "Use a sample of them")
    distinct, positions = np.unique(_all_points([test]), axis=0, return_inverse=True)
    tree, first = KDTree(distinct), np.empty(len(distinct), np.int64)
    for part in slices(len(distinct), _POINTS_PER_QUERY):
        first[part] = tree.query(distinct[part], k=16, distance_upper_bound=radius)[1].min(axis=1)
    return np.where(is_seen, SEEN, first[positions.reshape(-1)])


def seen_outputs(test: Predictions, others: list[Predictions]) -> np.ndarray | None:
    """[N] whether each example is among `others`, for far less memory than its id would take."""
    found = _among(test, others)
    return None if found is None else found[0]


def _among(test: Predictions, others: list[Predictions]) -> tuple[np.ndarray, float] | None:
    """Also returns the distance up to which outputs count as equal."""
    from scipy.spatial import KDTree

    if test.kind == "votes" or not others:
        return None
    seen = _all_points(others)
    spread = float(seen.std(axis=0).max())
    unit = test.task_class.output_unit(others[0].labels)
    radius = _TOLERANCE * max(unit, spread)
    if not spread > 100 * radius:
        return None
    tree = KDTree(np.unique(seen, axis=0))
    is_seen, near_misses = np.empty(test.examples, bool), 0
    for part, points in _points(test):
        distances, _ = tree.query(points, distance_upper_bound=10 * radius)
        is_seen[part] = distances <= radius
        near_misses += (np.isfinite(distances) & (distances > radius)).sum()
    return None if near_misses > max(3, 0.01 * test.examples) else (is_seen, radius)


def _all_points(splits: list[Predictions]) -> np.ndarray:
    return np.concatenate([points for each in splits for _, points in _points(each)])


def _points(predictions: Predictions) -> Iterator[tuple[slice, np.ndarray]]:
    """[n, _DIMENSIONS] random projections of all members' outputs, which keep their scale."""
    width = predictions.size * predictions.width
    directions = np.random.default_rng(0).normal(size=(width, _DIMENSIONS)) / np.sqrt(width)
    for part, chunk in predictions.chunks():
        outputs = chunk.swapaxes(0, 1).reshape(-1, width)
        yield part, np.nan_to_num(outputs, posinf=0, neginf=0) @ directions
