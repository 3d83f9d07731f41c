"""Conformal quantiles and p-values, from the order statistics of the calibration scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

# Scores are raised by this fraction, so that rounding cannot turn a tie against a new input.
_SLACK = 1e-4


@dataclass(frozen=True)
class RankedScores:
    """Enough of n non-negative scores to rank a new one, in a size that grows with ln(n).

    Attributes:
        exact: So many of the largest are all kept. After them, each kept rank is 1% beyond the
            last, and every answer is rounded to the safe side.
        values: The kept scores, largest first.
    """

    examples: int
    exact: int
    values: list[float]

    @classmethod
    def of(cls, scores: np.ndarray, exact: int = 400, distinct: np.ndarray | None = None) -> Self:
        """`distinct` are the scores of the first row with each input, where rows repeat.

        Equal rows may be independent draws, which all count, or copies, which count once. Each
        rank keeps the larger of its two scores, which holds either way.
        """
        examples = len(scores if distinct is None else distinct)
        ranks = _ranks(examples, exact)[:-1]
        kept = np.sort(scores)[::-1][ranks * (len(scores) + 1) // (examples + 1) - 1]
        if distinct is not None:
            kept = np.maximum(kept, np.sort(distinct)[::-1][ranks - 1])
        return cls(examples, exact, list(map(_stored, kept)))

    def quantile(self, level: float) -> float:
        """The ceil((n + 1) * level)-th smallest, which a new score exceeds with at most 1 - level.

        It is infinite where that is beyond the n scores.
        """
        rank = _rank(self.examples, level)
        kept = np.searchsorted(_ranks(self.examples, self.exact)[:-1], rank, side="right")
        return self.values[kept - 1] if kept else math.inf

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """(1 + the number of calibration scores that are at least as large) / (n + 1)."""
        larger = np.searchsorted(-np.array(self.values), -scores, side="right")
        return _ranks(self.examples, self.exact)[larger] / (self.examples + 1)


def conformal_quantiles(scores: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """[levels, D] from [n, D] scores, as `RankedScores.quantile` gives them."""
    ranks = np.array([_rank(len(scores), level) for level in levels])
    descending = np.vstack([np.full(scores.shape[1], np.inf), np.sort(scores, axis=0)[::-1]])
    return np.vectorize(_stored)(descending[ranks])


def examples_needed(level: float) -> int:
    """The fewest scores whose quantile at this level is finite."""
    return math.ceil(level / (1 - level) - 1e-9)


def _rank(examples: int, level: float) -> int:
    """That of the level's quantile, from 1 for the largest score; 0 if it lies beyond them."""
    return math.floor((examples + 1) * (1 - level) + 1e-9)


def _stored(score: float) -> float:
    return float(f"{score * (1 + _SLACK):.6g}")


@lru_cache(maxsize=64)
def _ranks(examples: int, exact: int) -> np.ndarray:
    """The kept ranks from 1, followed by examples + 1."""
    ranks = [1]
    while ranks[-1] <= examples:
        ranks.append(ranks[-1] + (1 if ranks[-1] < exact else -(-ranks[-1] // 100)))
    return np.minimum(ranks, examples + 1)
