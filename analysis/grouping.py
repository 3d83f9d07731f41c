"""Cuts a column into segments: its categories, bins of its numbers, or periods of its dates."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from analysis.io.columns import MISSING_LABEL, UNSEEN_LABEL, Column

_BINS, _FEW_VALUES, _MOST_PERIODS, _MOST_CATEGORIES = 5, 12, 31, 200


@dataclass(frozen=True)
class Grouping:
    """Assigns a column's values to segments. The last is that of missing values.

    Attributes:
        labels: One for each segment.
        codes: The categories with a segment of their own, ascending. One more holds the others.
        edges: Or else the largest value of each segment but the highest.
    """

    labels: list[str]
    codes: list[int] | None = None
    edges: list[float] | None = None

    @classmethod
    def of(cls, column: Column, values: np.ndarray) -> Self:
        """From [N] values as `Column` describes them. It never looks at a label or a loss."""
        known = values[np.isfinite(values)]
        if column.is_category:
            codes, counts = np.unique(known[known >= 0].astype(int), return_counts=True)
            kept = np.sort(codes[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]]).tolist()
            others = UNSEEN_LABEL if len(kept) == len(codes) else "(other)"
            return cls([*(str(column.label(c)) for c in kept), others, MISSING_LABEL], codes=kept)
        if not len(known):
            return cls(["(any)", MISSING_LABEL], edges=[])
        labels, edges = _periods(known) if column.kind == "date" else _bins(known)
        return cls([*labels, MISSING_LABEL], edges=edges)

    def assign(self, values: np.ndarray) -> np.ndarray:
        """[N] positions among the `labels`."""
        if self.codes is None:
            found = np.searchsorted(self.edges or [], values)
        else:
            own = np.searchsorted(self.codes, values)
            found = np.where(np.isin(values, self.codes), own, len(self.codes))
        return np.where(np.isnan(values), len(self.labels) - 1, found)


def members_of(segments: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of so many segments, the positions at which [N] `segments` name it."""
    ends = np.cumsum(np.bincount(segments, minlength=count))
    return np.split(np.argsort(segments, kind="stable"), ends[:-1])


def _bins(values: np.ndarray) -> tuple[list[str], list[float]]:
    """Each value alone if there are few, or else bins of about equal size with round edges."""
    distinct = np.unique(values)
    if len(distinct) <= _FEW_VALUES:
        # An array's values come back from float32 features, a little off.
        digits = 5 - math.floor(math.log10(np.diff(distinct).min())) if len(distinct) > 1 else 6
        return [_number(round(each, digits) + 0.0) for each in distinct.tolist()], (
            (distinct[:-1] + distinct[1:]) / 2
        ).tolist()
    cuts = np.quantile(values, np.arange(1, _BINS) / _BINS, method="lower")
    # Where most values are the largest, the others still get a bin.
    cuts = np.unique(np.minimum(cuts, distinct[-2]))
    gap = np.diff(cuts).min() if len(cuts) > 1 else np.diff(distinct).min()
    scale = 10.0 ** (1 - math.floor(math.log10(max(gap, 1e-300))))
    edges = [float(f"{math.ceil(cut * scale - 1e-3) / scale:.12g}") for cut in cuts]
    edges = sorted(set(edges))
    names = list(map(_number, edges))
    between = [f"over {low} to {high}" for low, high in pairwise(names)]
    return [f"up to {names[0]}", *between, f"over {names[-1]}"], [e + 1e-3 / scale for e in edges]


def _periods(days: np.ndarray) -> tuple[list[str], list[float]]:
    """Days, months, quarters, years or decades: the finest of which there are not too many."""
    ends = np.floor([days.min(), days.max()]).astype(np.int64).astype("datetime64[D]")
    for unit in ("D", "M", "3M", "Y", "10Y", "100Y", "1000Y"):
        first, last = ends.astype(f"datetime64[{unit}]")
        if (last - first).astype(int) < _MOST_PERIODS:
            break
    starts = np.arange(first, last + 1)
    labels = [str(start) for start in starts]
    if unit == "3M":
        labels = [f"{label[:-3]} Q{int(label[-2:]) // 3 + 1}" for label in labels]
    elif unit.endswith("0Y"):
        labels = [f"{start} to {int(str(start + 1)) - 1}" for start in starts]
    edges = starts[1:].astype("datetime64[D]").astype(float) - 1e-7
    return labels, edges.tolist()


def _number(value: float) -> str:
    return f"{value:.12g}" if abs(value) >= 1e4 else f"{value:.7g}"
