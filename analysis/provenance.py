"""How a split was drawn and what has seen it, which alone decides the guarantees that hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from analysis.io.progress import progress
from analysis.io.text import counted, printable
from analysis.scratch import scratch_array

# Up to this fraction of a split's rows may be repeats without a word.
FEW_REPEATS = 0.05
# The input id of a held-out row whose inputs the members were trained or chosen on.
SEEN = -1
_SEARCH_BLOCK = 1 << 20
# What is assumed of predictions from elsewhere.
INDEPENDENT_ROWS = (
    "the rows are independent (if they come in groups or in time order, add --not-independent)"
)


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


@dataclass(frozen=True, eq=False)
class Provenance:
    """What is known about the N rows of one split.

    Attributes:
        grouped: They were split by a group column, and are not independent draws.
        ordered: The splits are in time order.
        not_held_out: A sentence on why they may have trained the members, or are otherwise unlike
            new rows.
        assumes: Clauses on what a guarantee needs and nobody could check.
        new_classes: The classes that only test rows have. They stand for the classes of new rows
            that the model has no output for.
        unknown_labels: How many more rows were left out, as the model lacks their class.
        input_ids: [N] equal for equal inputs, and SEEN for those of an earlier split, if known.
        found_by: What was compared for `input_ids`.
        counted_repeats: The repeats of a run that stored only their number.
        periods: For splits in time order, each one's first and last date or time, as text.
    """

    grouped: bool = False
    ordered: bool = False
    not_held_out: str | None = None
    assumes: tuple[str, ...] = ()
    new_classes: tuple[int, ...] = ()
    unknown_labels: int = 0
    input_ids: np.ndarray | None = None
    found_by: Literal["inputs", "outputs"] = "inputs"
    counted_repeats: Repeats | None = None
    periods: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def from_header(cls, header: dict[str, Any], input_ids: np.ndarray | None) -> Self:
        return cls(
            grouped=bool(header.get("grouped")),
            ordered=bool(header.get("ordered")),
            not_held_out=header.get("not_held_out"),
            assumes=tuple(map(str, header.get("assumes") or ())),
            new_classes=tuple(map(int, header.get("new_classes") or ())),
            input_ids=input_ids,
            periods=dict(header.get("periods") or {}),
        )

    def to_header(self) -> dict[str, Any]:
        """Its keys in a file of stored predictions, where `input_ids` are a column."""
        return {
            "grouped": bool(self.grouped),
            "ordered": bool(self.ordered),
            "not_held_out": self.not_held_out,
            "assumes": list(self.assumes),
            "new_classes": list(self.new_classes),
            "periods": self.periods,
        }

    @cached_property
    def repeats(self) -> Repeats | None:
        if self.counted_repeats is not None or self.input_ids is None:
            return self.counted_repeats
        return Repeats.of(self.input_ids, self.found_by)

    def why_not_a_sample(self, split: str) -> str | None:
        """Why these rows are not independent draws of new data, if they are not."""
        if split != "test":
            role = "trained the ensemble" if split == "train" else "may have chosen it"
            return f"the {split} examples {role}, and only a test split can certify."
        reason = printable(self.not_held_out or "")
        if reason:
            return f"{reason[0].lower()}{reason[1:].rstrip('.')}."
        if self.grouped:
            return "the test rows come in groups, and every bound needs independent examples."
        if self.ordered:
            return (
                "the rows are split in time order, and later data need not be like the test rows."
            )
        if self.unknown_labels:
            return (
                "the examples of classes that the run lacks were left out, and it errs on them all."
            )
        return None

    def assuming(self, *clauses: str) -> Self:
        return replace(self, assumes=tuple(dict.fromkeys([*self.assumes, *clauses])))

    def dependent(self) -> Self:
        """As the user declares with --not-independent."""
        reason = "the rows are not independent draws (--not-independent)."
        return replace(self, grouped=True, not_held_out=reason)

    def also_seen(self, seen: np.ndarray) -> Self:
        """With the rows marked at which [N] booleans are true."""
        ids = np.arange(len(seen)) if self.input_ids is None else self.input_ids
        return replace(self, input_ids=np.where(seen, SEEN, ids))

    def for_new_rows(self, input_ids: np.ndarray | None, unknown_labels: int) -> "Provenance":
        """That of further rows from the same source, on which the same members are evaluated."""
        return Provenance(
            self.grouped,
            self.ordered,
            assumes=self.assumes,
            unknown_labels=unknown_labels,
            periods=self.periods,
            input_ids=input_ids,
        )


def join_provenance(parts: Sequence[Provenance]) -> Provenance:
    """For the members of several runs on the same rows: what holds for all of them."""
    with_ids = [each for each in parts if each.input_ids is not None]
    joined = Provenance(
        grouped=any(each.grouped for each in parts),
        ordered=any(each.ordered for each in parts),
        not_held_out=next(filter(None, (each.not_held_out for each in parts)), None),
        new_classes=tuple(sorted({code for each in parts for code in each.new_classes})),
        periods=parts[0].periods if all(p.periods == parts[0].periods for p in parts) else {},
        unknown_labels=max(each.unknown_labels for each in parts),
        input_ids=with_ids[0].input_ids if with_ids else None,
        found_by=with_ids[0].found_by if with_ids else "inputs",
        counted_repeats=next(filter(None, (each.counted_repeats for each in parts)), None),
    )
    for each in with_ids[1:]:
        joined = joined.also_seen(np.asarray(each.input_ids) == SEEN)
    return joined.assuming(*(clause for each in parts for clause in each.assumes))


def input_ids_of(identities: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """[N] SEEN, or the first position with the same input, from hashes of the inputs."""
    order = np.argsort(identities, kind="stable")
    ordered = identities[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    distinct, first = ordered[is_first], order[is_first]
    del ordered
    # Unlike np.isin, this holds no further number for each row.
    with progress("Looking for repeated inputs", len(seen)) as advance:
        for start in range(0, len(seen) if len(distinct) else 0, _SEARCH_BLOCK):
            block = np.sort(seen[start : start + _SEARCH_BLOCK])  # In order, it is found sooner.
            places = np.minimum(np.searchsorted(distinct, block), len(distinct) - 1)
            first[places[distinct[places] == block]] = SEEN
            advance(len(block))
    del distinct
    ids = scratch_array(order.shape, np.int64)
    ids[order] = first[np.cumsum(is_first) - 1]
    return ids


def unseen_rows(input_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of all rows with unseen inputs, and of the first row with each such input."""
    unseen = np.flatnonzero(input_ids != SEEN)
    _, first = np.unique(input_ids[unseen], return_index=True)
    return unseen, unseen[np.sort(first)]
