"""Finds the segments that fare worse than the other examples by more than noise."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtr

from analysis.grouping import Grouping
from analysis.io.columns import Columns
from analysis.segments.figures import ByExample, Segment

FALSE_ALARM = 0.05
"""The most that the chance of naming any segment may be, where none is worse."""
_FEWEST_EXAMPLES, _MOST_FOUND = 30, 5
# A segment with nearly all examples is not worse: the few others are better.
_LARGEST_SHARE = 0.8
# With a million rows every difference is beyond noise, so it must also be this large: as a share
# of the other examples' loss, or of the root mean square error.
_LEAST_EFFECT = 0.1


@dataclass(frozen=True)
class Finding:
    """The segment's `loss` is higher, or its `bias` larger, than that of the other examples.

    Attributes:
        others: That figure on the other examples.
        p_value: Multiplied by the number of comparisons (Bonferroni).
    """

    segment: Segment
    worse_in: Literal["loss", "bias"]
    others: float
    p_value: float


@dataclass(frozen=True)
class Search:
    """What was `found` among so many `searched` segments, the clearest first."""

    columns: int
    searched: int
    false_alarm: float
    independent: bool
    found: list[Finding]


class _Candidate(NamedTuple):
    p_value: float
    score: float
    column: int
    grouping: Grouping
    segment: int
    worse_in: Literal["loss", "bias"]
    others: float


def search(columns: Columns, examples: ByExample, rows: np.ndarray, independent: bool) -> Search:
    """Compares each segment of each column with the rest of the examples at `rows`.

    Args:
        independent: Whether those are independent draws, as the chance of a false alarm assumes.
    """
    figures: dict[Literal["loss", "bias"], np.ndarray] = {
        "loss": examples.losses(rows).astype(float)
    }
    compared = examples.compared(rows)
    if compared is not None:
        figures["bias"] = compared[0].astype(float) - compared[1]
    searched, candidates = 0, []
    for position, column in enumerate(columns.columns):
        values = columns.values_of(position)[rows]
        grouping = Grouping.of(column, values)
        segments = grouping.assign(values)
        sizes = np.bincount(segments)
        most = min(_LARGEST_SHARE * len(rows), len(rows) - _FEWEST_EXAMPLES)
        tested = np.flatnonzero((sizes >= _FEWEST_EXAMPLES) & (sizes <= most))
        searched += len(tested)
        for name, figure in figures.items():
            own, others, scores = _against_the_rest(figure, segments, tested)
            # A bias may point either way, and a loss only up.
            tails = 1 if name == "loss" else 2
            scores = scores if name == "loss" else np.abs(scores)
            freedom = np.minimum(sizes[tested], len(rows) - sizes[tested]) - 1
            p_values = tails * stdtr(freedom, -scores)
            candidates += [
                _Candidate(
                    p_values[at], scores[at], position, grouping, tested[at], name, others[at]
                )
                for at in np.flatnonzero(_matters(name, own, others, figure, examples.least_loss))
            ]
    comparisons = searched * len(figures)
    clear = [each for each in candidates if each.p_value * comparisons <= FALSE_ALARM]
    found = [_finding(each, comparisons, columns, examples, rows) for each in _clearest(clear)]
    return Search(len(columns.columns), searched, FALSE_ALARM, independent, found)


def _against_the_rest(
    figure: np.ndarray, segments: np.ndarray, tested: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the `tested` segments: their means, those of all other examples, and Welch's t.

    As in `unpaired`, neither variance is taken below the pooled one.
    """
    centre = figure.mean()
    parts = (np.ones(len(figure)), figure - centre, (figure - centre) ** 2)
    inside = np.array([np.bincount(segments, each)[tested] for each in parts])
    outside = np.array([[each.sum()] for each in parts]) - inside
    sizes, sums, squares = np.stack([inside, outside], axis=1)
    means = sums / sizes
    deviations = np.maximum(squares - sums * means, 0)
    pooled = deviations.sum(axis=0) / max(len(figure) - 2, 1)
    variance = (np.maximum(deviations / (sizes - 1), pooled) / sizes).sum(axis=0)
    scores = (means[0] - means[1]) / np.sqrt(np.maximum(variance, 1e-300))
    return means[0] + centre, means[1] + centre, scores


def _matters(
    name: str, own: np.ndarray, others: np.ndarray, figure: np.ndarray, least_loss: float
) -> np.ndarray:
    if name == "bias":
        return np.abs(own) - np.abs(others) > _LEAST_EFFECT * np.sqrt(np.mean(figure**2))
    # A log density has no natural zero, and is compared in nats.
    return own - others > _LEAST_EFFECT * (others if least_loss == 0 else 1.0)


def _clearest(candidates: list[_Candidate]) -> list[_Candidate]:
    """One for each column and figure. A bias comes first, since hard examples explain no bias."""
    best: dict[tuple[int, str], _Candidate] = {}
    for each in sorted(candidates, key=lambda each: -each.score):
        best.setdefault((each.column, each.worse_in), each)
    biased = [each for each in best.values() if each.worse_in == "bias"]
    named = {(each.column, each.segment) for each in biased[:_MOST_FOUND]}
    lossy = [
        each
        for each in best.values()
        if each.worse_in == "loss" and (each.column, each.segment) not in named
    ]
    count = max(_MOST_FOUND - len(lossy), (_MOST_FOUND + 1) // 2)
    return [*biased[:count], *lossy][:_MOST_FOUND]


def _finding(
    found: _Candidate, comparisons: int, columns: Columns, examples: ByExample, rows: np.ndarray
) -> Finding:
    segments = found.grouping.assign(columns.values_of(found.column)[rows])
    name, label = columns.names[found.column], found.grouping.labels[found.segment]
    segment = examples.segment(name, label, rows[segments == found.segment])
    return Finding(segment, found.worse_in, float(found.others), float(found.p_value * comparisons))
