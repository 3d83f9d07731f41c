"""One column's distribution in a few bins, and how far new values are from it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from analysis.io.columns import MISSING_LABEL, UNSEEN, UNSEEN_LABEL, Column
from analysis.io.text import quoted

_QUANTILES = np.linspace(0.02, 0.98, 49)
_NAMED_FRACTION, _NAMED_COUNT = 0.01, 5
"""A category has a bin of its own from this fraction and this number of the rows."""
_SHARED_BINS = 16
"""The other categories share these, by their code."""
_MISSING_BIN, _UNSEEN_BIN, _FIRST_BIN = 0, 1, 2


@dataclass(frozen=True)
class Histogram:
    """The bins are: missing, unseen, and then those of the values.

    Attributes:
        cuts: The upper ends of a number's bins, or the codes of the categories with their own.
        singletons: The fraction of rows whose category occurs once. So many more new rows will
            have an unseen one without any drift (Good and Turing).
    """

    name: str
    cuts: list[float]
    counts: list[int]
    singletons: float = 0.0

    @classmethod
    def fit(cls, column: Column, values: np.ndarray) -> Self:
        known = values[~_is_missing(column, values)]
        cuts, singletons = [], 0.0
        if column.is_category:
            codes, counts = np.unique(known[known != UNSEEN], return_counts=True)
            cuts = codes[counts >= max(_NAMED_FRACTION * len(values), _NAMED_COUNT)].tolist()
            singletons = float((counts == 1).sum() / len(values))
        elif len(known):
            quantiles = np.unique(np.quantile(known, _QUANTILES, method="nearest"))
            # A cut on either side, so that rounding cannot move a frequent value across one.
            margin = 1e-6 * np.abs(quantiles) + 1e-4 * np.ptp(quantiles) + 1e-300
            cuts = np.unique([quantiles - margin, quantiles + margin]).tolist()
        counts = cls(column.name, cuts, []).count(column, values)
        return cls(column.name, cuts, counts.tolist(), singletons)

    def count(self, column: Column, values: np.ndarray) -> np.ndarray:
        """[bins] how many of the values fall in each."""
        missing = _is_missing(column, values)
        known = values[~missing]
        places, size = np.searchsorted(self.cuts, known), len(self.cuts) + 1
        if column.is_category:
            shared = len(self.cuts) + known.astype(np.int64) % _SHARED_BINS
            places = np.where(np.isin(known, self.cuts), places, shared)
            places[known == UNSEEN] = _UNSEEN_BIN - _FIRST_BIN
            size = len(self.cuts) + _SHARED_BINS
        counts = np.bincount(places + _FIRST_BIN, minlength=size + _FIRST_BIN)
        counts[_MISSING_BIN] = missing.sum()
        return counts


@dataclass(frozen=True)
class Comparison:
    """The `counts` of new values beside a histogram."""

    column: Column
    histogram: Histogram
    counts: np.ndarray

    @property
    def fractions(self) -> np.ndarray:
        """[2, bins] of the stored and of the new values."""
        counts = np.array([self.histogram.counts, self.counts])
        return counts / counts.sum(axis=1, keepdims=True)

    @property
    def missing(self) -> list[float]:
        return self.fractions[:, _MISSING_BIN].tolist()

    @property
    def unseen(self) -> list[float]:
        return self.fractions[:, _UNSEEN_BIN].tolist()

    def distance(self) -> float:
        """Total variation for categories, and else Kolmogorov-Smirnov: a fraction of the rows."""
        gaps = self.fractions[1] - self.fractions[0]
        if self.column.is_category:
            return float(np.abs(gaps).sum() / 2)
        return float(np.abs(gaps.cumsum()).max())

    def fraction_noise(self, level: float) -> float:
        """What the gap in one fraction exceeds with at most this chance, by Hoeffding's bound."""
        return math.sqrt(math.log(2 / level) * self._inverse_size() / 2)

    def distance_noise(self, level: float) -> float:
        """The same for the distance: Kolmogorov's bound, or McDiarmid's around the mean."""
        if not self.column.is_category:
            return self.fraction_noise(level)
        pooled = self.counts + self.histogram.counts
        pooled = pooled / pooled.sum()
        mean = np.sqrt(pooled * (1 - pooled) * self._inverse_size()).sum() / 2
        return float(mean) + self.fraction_noise(level) + self.histogram.singletons

    def largest_change(self) -> str:
        """The values whose fraction of the rows changed most, in words."""
        labels, fractions = [MISSING_LABEL, UNSEEN_LABEL], self.fractions
        cuts = self.histogram.cuts
        if self.column.is_category:
            labels += [quoted(self.column.label(code)) for code in cuts]
            fractions = fractions[:, : len(labels)]
        else:
            labels += [f"above {self._cut_text(cut)}" for cut in cuts]
            above = fractions[:, :_FIRST_BIN:-1].cumsum(axis=1)[:, ::-1]
            fractions = np.hstack([fractions[:, :_FIRST_BIN], above])
        gaps = np.abs(fractions[1] - fractions[0])
        # Missing values lower every other fraction, so they win a near tie.
        gaps[_MISSING_BIN] *= 1.2
        place = int(gaps.argmax())
        return f"{labels[place]}: {fractions[0, place]:.1%} to {fractions[1, place]:.1%}"

    def _cut_text(self, cut: float) -> str:
        return str(self.column.label(cut))[:10] if self.column.kind == "date" else f"{cut:,.6g}"

    def _inverse_size(self) -> float:
        return 1 / sum(self.histogram.counts) + 1 / int(self.counts.sum())


def _is_missing(column: Column, values: np.ndarray) -> np.ndarray:
    missing = np.isnan(values)
    if None in column.categories:
        missing |= values == column.categories.index(None)
    return missing
