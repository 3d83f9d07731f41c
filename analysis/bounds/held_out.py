"""The examples that may calibrate and certify what was fixed on others."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from analysis.bounds.direct import clopper_pearson
from analysis.bounds.kl import MIN_EXAMPLES, kl_upper
from analysis.predictions import Predictions
from analysis.provenance import unseen_rows


class Tally(NamedTuple):
    """The sum of the losses of some examples, and their number."""

    total: float
    examples: float


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Positions among the analysed examples.

    Attributes:
        distinct: Where many inputs repeat, `rows` are those that training did not have, and these
            are the first row of each.
        no_guarantee: Why nothing measured on them is guaranteed for new data, if it is not.
        input_ids: With `distinct`, [N] for all the analysed examples.
    """

    rows: np.ndarray
    distinct: np.ndarray | None = None
    no_guarantee: str | None = None
    input_ids: np.ndarray | None = None

    @classmethod
    def of(cls, predictions: Predictions, rows: np.ndarray) -> "HeldOut":
        reason, provenance = predictions.no_guarantee, predictions.provenance
        repeats = provenance.repeats
        if reason or repeats is None or not repeats.are_many:
            return cls(rows, None, reason)
        if provenance.input_ids is not None:
            unseen, distinct = unseen_rows(provenance.input_ids[rows])
            if len(distinct) >= MIN_EXAMPLES:
                return cls(rows[unseen], rows[distinct], None, provenance.input_ids)
        return cls(rows, None, f"{repeats.in_words()}.")

    @property
    def unseen_only(self) -> bool:
        return self.distinct is not None

    @property
    def counted(self) -> np.ndarray:
        """The rows, with each input once."""
        return self.rows if self.distinct is None else self.distinct

    @property
    def samples(self) -> list[np.ndarray]:
        """Equal rows may be independent draws or copies, so a bound must hold on each of these."""
        return [self.rows] if self.distinct is None else [self.rows, self.distinct]

    def only(self, chosen: np.ndarray) -> "HeldOut":
        """Those at which [N] booleans are true, which must not tell copies apart."""
        distinct = None if self.distinct is None else self.distinct[chosen[self.distinct]]
        return replace(self, rows=self.among(chosen), distinct=distinct)

    def halves(self) -> tuple["HeldOut", "HeldOut"]:
        """Two random halves that share no input."""
        first, second = np.array_split(np.random.default_rng(0).permutation(self.counted), 2)
        if self.input_ids is None:
            return replace(self, rows=first), replace(self, rows=second)
        in_first = np.isin(self.input_ids, self.input_ids[first])
        return self.only(in_first), self.only(~in_first)

    def among(self, chosen: np.ndarray) -> np.ndarray:
        """The rows at which [N] booleans are true."""
        return self.rows[chosen[self.rows]]

    def bound(
        self,
        losses: np.ndarray,
        chosen: np.ndarray,
        delta: float,
        target_range: tuple[float, float] | None = None,
    ) -> float | None:
        """Bounds the expected loss on new examples like the `chosen`, by a rule fixed beforehand.

        [N] `losses` are booleans, or squared or Hamming losses within the `target_range`.
        """
        own = (losses[rows[chosen[rows]]] for rows in self.samples)
        tallies = [Tally(float(each.sum()), len(each)) for each in own]
        return self.bound_from(tallies, losses.dtype, delta, target_range)

    def bound_from(
        self,
        tallies: list[Tally],
        dtype: np.dtype,
        delta: float,
        target_range: tuple[float, float] | None,
    ) -> float | None:
        """The same from the tally on each of the `samples`, of losses that have this type."""
        if self.no_guarantee or (dtype.kind != "b" and target_range is None):
            return None

        def of(total: float, examples: float) -> float:
            if target_range is None:
                return clopper_pearson(int(total), int(examples), delta)
            most = (target_range[1] - target_range[0]) ** 2
            if not examples:
                return most
            return most * kl_upper(total / examples / most, -math.log(delta) / examples)

        return max(of(*tally) for tally in tallies)
