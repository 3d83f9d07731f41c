"""Columns whose values name things. A cell is read as its place among training's categories."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io import values as parsing
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.onnx_graph import ML, Graph, Value
from analysis.io.spelling import plain, spelled
from analysis.io.table import Table
from analysis.io.text import listed, quoted
from members.data.tabular.column import Cells, Column, Writer
from members.data.tabular.lookalikes import loose

MAX_CATEGORIES = 1_000
"""Per column, with one input each."""
MAX_ONE_HOT = 100
"""A column with more categories is embedded, if the model can do that."""
UNSEEN, _SEVERAL = -1, -2
_TRUTH = {"false": "0", "true": "1"}
_WHOLE = re.compile(r"\+?(-?)0*([0-9]+)(?:\.0*)?")
_EXACT_FLOATS = 2**53


class CodedColumn(Column):
    categories: list[Any]
    numbered: bool = False
    """The categories are numbers, and match in any spelling."""

    def model_post_init(self, context: Any) -> None:
        _ = self.places  # On loading, so that the first request does not wait for it.

    @cached_property
    def places(self) -> dict[str | None, int]:
        return dict(zip(self.categories, range(len(self.categories)), strict=True))

    def read(self, cells: Cells, said: Diagnostics) -> np.ndarray:
        distinct, codes = cells.distinct()
        words = distinct.to_pylist()
        known = self.places
        places = np.array([known.get(word, UNSEEN) for word in words], float)
        places[np.asarray(distinct.is_null())] = np.nan
        if pa.types.is_floating(cells.type):
            self._refuse_rounded(cells)
        others = np.flatnonzero(places == UNSEEN)
        if len(others):
            places[others] = self._respelled([plain(words[place]) for place in others])
            if cells.table.is_number(cells.name) and np.any(places == _SEVERAL):
                raise InputError(
                    f"{cells.first(places[codes] == _SEVERAL)}, which may be any of several codes "
                    "with leading zeros. Give the column as text."
                )
            places[places == _SEVERAL] = UNSEEN
        values = places[codes]
        unseen = [words[place] for place in np.flatnonzero(places == UNSEEN)]
        if unseen:
            self._warn_of_unseen(unseen, values == UNSEEN, said)
        return values

    def read_cell(self, cell: Any) -> float | None:
        if isinstance(cell, str):
            return self.places.get(cell)
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return math.nan
        if isinstance(cell, int):
            return self.places.get(str(cell).lower())
        if isinstance(cell, float) and abs(cell) < _EXACT_FLOATS:
            return self.places.get(spelled(cell))
        return None

    def export_places(self, graph: Graph, missing: Sequence[str]) -> Value:
        """[N, 1] places among the categories, or UNSEEN. Of other spellings, it knows the usual."""
        places: dict[str, int] = {}
        known = {word: place for word, place in self.places.items() if word is not None}
        for word, place in known.items():
            if word in _TRUTH:
                places |= dict.fromkeys([word.title(), word.upper()], place)
            elif self.numbered and _whole(word) == word:
                places[f"{word}.0"] = place
        places |= dict.fromkeys(["", *missing], self.places.get(None, UNSEEN)) | known
        found = graph.input(self.name, str).op(
            "LabelEncoder",
            domain=ML,
            keys_strings=list(places),
            values_int64s=list(places.values()),
            default_int64=UNSEEN,
        )
        return found.reshape(-1, 1)

    def made_up(self, count: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        words = rng.choice(np.array([*self.categories, None], object), count)
        words[rng.random(count) < 0.05] = None
        words[rng.random(count) < 0.05] = "an unseen category"
        return words, np.array([word or "" for word in words], object)

    def label(self, value: float) -> Any:
        return self.categories[int(value)] if value >= 0 else None

    def tally(self, cells: Cells, so_far: Any) -> Any:
        counts = so_far or Counter()
        words, codes = category_codes(*cells, numbered=self.numbered)
        counts.update(dict(zip(words, np.bincount(codes).tolist(), strict=True)))
        return counts

    def _warn_of_unseen(self, words: list[str], unseen: np.ndarray, said: Diagnostics) -> None:
        said.warn(
            f"Column {quoted(self.name)} holds categories that training did not see, which count "
            f"as none of the known ones: {listed(words, 3)}.",
            np.flatnonzero(unseen),
            topic=(self.name, "unseen"),
        )

    def _respelled(self, words: list[str]) -> list[int]:
        """The places of words that are no category as they stand."""
        numbers = self._as_numbers(words) if self.numbered else [None] * len(words)
        places = []
        for word, number in zip(words, numbers, strict=True):
            place = self.places.get(word, number)
            whole = _whole(word)
            # A word with zeros of its own is another code, and not one that has lost them.
            if place is None and whole is not None and not re.match(r"0\d", word):
                place = self.places.get(whole, self._by_whole_number.get(whole))
            places.append(self._by_loose.get(loose(word), UNSEEN) if place is None else place)
        return places

    def _as_numbers(self, words: list[str]) -> list[int | None]:
        found = parsing.parse_spelled(pa.array(words, pa.string()))
        places = []
        for unit, *readings in zip(found.words.to_pylist(), *found.by_mark.values(), strict=True):
            numbers = {spelled(value) for value in readings if math.isfinite(value) and not unit}
            known = [self.places[number] for number in numbers if number in self.places]
            places.append(known[0] if len(known) == 1 else None)
        return places

    @cached_property
    def _by_whole_number(self) -> dict[str, int]:
        """Of the categories such as 007 and true, which may come as 7 and 1."""
        found: dict[str, int] = {}
        for place, word in enumerate(self.categories):
            could_be = word and (word[0] in "0+-" or "." in word or word in _TRUTH)
            whole = _whole(word) if could_be else None
            if whole is not None:
                found[whole] = _SEVERAL if whole in found else place
        return found

    @cached_property
    def _by_loose(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for place, word in enumerate(self.categories):
            if word is not None:
                key = word.casefold().removesuffix(".")  # Categories are plain already.
                found[key] = UNSEEN if key in found else place
        return found

    @cached_property
    def _has_long_codes(self) -> bool:
        """Whether some category is a whole number that a float cannot hold."""
        long = (_whole(word) for word in self.categories if word and 15 < len(word) < 310)
        return any(whole and float(whole) != int(whole) for whole in long)

    def _refuse_rounded(self, cells: Cells) -> None:
        rounded = np.abs(cells.chosen(cells.table.numbers(cells.name))) >= _EXACT_FLOATS
        if rounded.any() and self._has_long_codes:
            raise InputError(
                f"{cells.first(rounded)}, a float that may have lost digits of its code. One "
                "missing value turns integers into floats: give the codes as text."
            )


class CategoryColumn(CodedColumn):
    """One feature per category seen in train. Any other category sets none of them."""

    kind: Literal["category"] = "category"
    categories: list[str | None]
    """None stands for a missing value."""

    @property
    def width(self) -> int:
        return len(self.categories)

    @property
    def had_blanks(self) -> bool:
        return None in self.places

    @classmethod
    def writer(cls, columns: Sequence[Self], starts: np.ndarray) -> Writer:
        if_missing = np.array([column.places.get(None, UNSEEN) for column in columns])

        def write(values: np.ndarray, out: np.ndarray) -> None:
            places = np.where(np.isnan(values), if_missing, values).astype(np.int64)
            rows, at = np.nonzero(places >= 0)
            out[rows, starts[at] + places[rows, at]] = 1

        return write

    def export(self, graph: Graph, missing: Sequence[str]) -> list[Value]:
        places = self.export_places(graph, missing)
        return [places.op("Equal", np.arange(self.width)).cast(np.float32)]

    def refitted(self, tally: Any) -> Self:
        words = [word for word, _ in tally.most_common() if word is not None][:MAX_CATEGORIES]
        return self.changed(categories=sorted(words) + ([None] if None in tally else []))


class EmbeddedColumn(CodedColumn):
    """One feature, a code: from 1 for `categories`, and 0 for rare, missing or new ones."""

    kind: Literal["embedded"] = "embedded"
    categories: list[str]
    blanks: bool = False

    @property
    def width(self) -> int:
        return 1

    @property
    def had_blanks(self) -> bool:
        return self.blanks

    @classmethod
    def writer(cls, columns: Sequence[Self], starts: np.ndarray) -> Writer:
        def write(values: np.ndarray, out: np.ndarray) -> None:
            out[:, starts] = np.fmax(values, UNSEEN) + 1

        return write

    def export(self, graph: Graph, missing: Sequence[str]) -> list[Value]:
        return [(self.export_places(graph, missing) + np.ones(1, np.int64)).cast(np.float32)]

    def refitted(self, tally: Any) -> Self:
        repeated = [word for word, count in tally.items() if word is not None and count > 1]
        return self.changed(categories=sorted(repeated), blanks=None in tally)

    def _warn_of_unseen(self, words: list[str], unseen: np.ndarray, said: Diagnostics) -> None:
        if unseen.mean() > 0.5:  # Some such values are normal in a column of so many.
            said.warn(
                f"Most values of column {quoted(self.name)} were rare or unseen in training, and "
                f"count as none of the known ones: {listed(words, 3)}.",
                np.flatnonzero(unseen),
                topic=(self.name, "unseen"),
            )


def _whole(word: str) -> str | None:
    """One spelling for true, 1, 1.0 and 001. None for what is no whole number."""
    parts = _WHOLE.fullmatch(word)
    return _TRUTH.get(word) if parts is None else parts[1] + parts[2]


def category_codes(
    table: Table, name: str, rows: np.ndarray | None, numbered: bool
) -> tuple[list[str | None], np.ndarray]:
    """The distinct categories in these rows, and each row's place among them."""
    cells = Cells(table, name, rows)
    distinct, codes = cells.distinct()
    words = [word and plain(word) for word in distinct.to_pylist()]
    if numbered:
        values = np.full(len(words), np.nan)
        values[codes] = cells.chosen(table.numbers(name))
        words = [w if np.isnan(v) else spelled(v) for w, v in zip(words, values, strict=True)]
    index = {word: place for place, word in enumerate(dict.fromkeys(words))}
    return list(index), np.array([index[word] for word in words], dtype=np.int64)[codes]
