"""Counts the test rows that repeat the inputs of a training, validation or other test row."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from analysis.io.text import counted

# Up to this fraction of the test rows may be repeats without a word.
FEW_REPEATS = 0.05
# The input id of a test row whose inputs are those of a training or validation row.
SEEN = -1


@dataclass(frozen=True)
class Repeats:
    """How many of a test split's `examples` are repeats.

    Attributes:
        seen: Rows with the inputs of a training or validation row.
        duplicates: Other rows that have the inputs of an earlier test row.
        found_by: "inputs", "outputs", or "count" if it is unknown which rows they are.
    """

    examples: int
    seen: int
    duplicates: int
    found_by: Literal["inputs", "outputs", "count"]

    @classmethod
    def of(cls, input_ids: np.ndarray, found_by: Literal["inputs", "outputs"]) -> Self:
        unseen, distinct = unseen_rows(input_ids)
        total = len(input_ids)
        return cls(total, total - len(unseen), len(unseen) - len(distinct), found_by)

    @property
    def are_many(self) -> bool:
        return max(self.seen, self.duplicates) > FEW_REPEATS * self.examples

    @property
    def many_seen(self) -> bool:
        return self.seen > FEW_REPEATS * self.examples

    def in_words(self) -> str:
        what = "outputs" if self.found_by == "outputs" else "inputs"
        rows = counted(self.examples, "test example")
        if not self.seen:
            return f"{self.duplicates:,} of {rows} repeat the {what} of another test example"
        words = f"{self.seen:,} of {rows} repeat the {what} of a training or validation example"
        if self.duplicates:
            words += f", and {self.duplicates:,} more those of another test example"
        return words


def ids_from_digests(digests: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """[N] from the hashes of the inputs, and of those that training saw."""
    return np.where(np.isin(digests, seen), SEEN, np.unique(digests, return_inverse=True)[1])


def unseen_rows(input_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of all rows with unseen inputs, and of the first row with each such input."""
    unseen = np.flatnonzero(input_ids != SEEN)
    _, first = np.unique(input_ids[unseen], return_index=True)
    return unseen, unseen[np.sort(first)]
