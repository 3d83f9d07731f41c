"""How one column of a table becomes model inputs."""

from typing import Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io.errors import InputError
from analysis.io.text import listed, quoted
from members.data.diagnostics import Diagnostics
from members.data.encoder import Stored
from members.data.tabular import dates
from members.data.tabular.numbers import spelled
from members.data.tabular.spelling import plain, respellings
from members.data.tabular.table import Table

_LONG_TAIL = 2.0
"""The skewness from which a column is compressed."""


class NumberColumn(Stored):
    """One input, (asinh(x / knee) - mean) * gain, and a flag if train had missing values."""

    kind: Literal["number", "date"] = "number"
    name: str
    fill: float = 0.0
    flag_blanks: bool = False
    knee: float | None = None
    """Well above it values are on a log scale. None leaves them as they are."""
    mean: float = 0.0
    gain: float = 1.0
    day_first: bool = False

    @property
    def width(self) -> int:
        return 1 + self.flag_blanks

    def fitted(self, table: Table, rows: np.ndarray, scaling: str) -> Self:
        values = self._values(table, self.name)[rows]
        known = values[~np.isnan(values)]
        self.fill = float(np.median(known)) if len(known) else 0.0
        self.flag_blanks = len(known) < len(values)
        if scaling == "none" or len(known) == 0:
            return self
        if scaling == "auto" and self.kind == "number":
            self.knee = _knee(known)
        known = self._compressed(known)
        with np.errstate(over="ignore"):
            self.mean, spread = float(known.mean()), float(known.std())
        if not np.isfinite(spread):
            raise InputError(f"{table.source}: column {quoted(self.name)} is too large to scale.")
        # The model cannot learn what to do with a column that never varies, so it stays 0.
        self.gain = 1 / spread if known.min() < known.max() and spread > 0 else 0.0
        return self

    def write(
        self, out: np.ndarray, table: Table, name: str, rows: np.ndarray, diagnostics: Diagnostics
    ) -> None:
        values = self._values(table, name)[rows]
        missing = np.isnan(values)
        scaled = (self._compressed(np.where(missing, self.fill, values)) - self.mean) * self.gain
        if len(huge := np.flatnonzero(np.abs(scaled) > 1e30)):
            raise InputError(f"{table.cell(name, rows[huge[0]])}, which is too large to use.")
        out[:, 0] = scaled
        if self.flag_blanks:
            out[:, 1] = missing

    def _compressed(self, values: np.ndarray) -> np.ndarray:
        return values if self.knee is None else np.arcsinh(values / self.knee)

    def _values(self, table: Table, name: str) -> np.ndarray:
        if self.kind == "number":
            remedy = "Correct it, or name it in data.missing or the column in data.categorical"
            return table.finite_numbers(name, remedy)
        if table.is_date(name):
            return dates.days(table.columns[name], False)
        text = table.text(name)
        day_first = dates.day_comes_first(text)
        values = dates.days(text, self.day_first if day_first is None else day_first)
        invalid = np.flatnonzero(np.isnan(values) & text.is_valid().to_numpy(zero_copy_only=False))
        if len(invalid):
            raise InputError(
                f"{table.cell(name, invalid[0])}, which is not a date like 2024-12-31."
            )
        return values


def _knee(values: np.ndarray) -> float | None:
    if values.min() < 0 or len(np.unique(values)) < 20:
        return None
    centred = values / values.max() - np.mean(values / values.max())
    if np.mean(centred**3) < _LONG_TAIL * np.mean(centred**2) ** 1.5:
        return None
    return float(np.median(values[values > 0])) / 4


class CategoryColumn(Stored):
    """One input per category seen in train. Any other category sets none of them."""

    kind: Literal["category"] = "category"
    name: str
    categories: list[str | None]
    """None stands for a missing value."""
    numbered: bool = False
    """The categories are numbers, and match in any spelling."""

    @property
    def width(self) -> int:
        return len(self.categories)

    def write(
        self, out: np.ndarray, table: Table, name: str, rows: np.ndarray, diagnostics: Diagnostics
    ) -> None:
        words, codes = category_codes(table, name, rows, self.numbered)
        index = {category: place for place, category in enumerate(self.categories)}
        matches = respellings(filter(None, words), filter(None, self.categories))
        index |= {word: index[known] for word, known in matches.items()}
        places = np.array([index.get(word, -1) for word in words], dtype=np.int64)[codes]
        seen = np.flatnonzero(places >= 0)
        out[seen, places[seen]] = 1
        if unseen := [word for word in words if word is not None and word not in index]:
            diagnostics.warn(
                f"Column {quoted(name)} holds categories that training did not see, which count "
                f"as none of the known ones: {listed(unseen, 3)}."
            )


def category_codes(
    table: Table, name: str, rows: np.ndarray, numbered: bool
) -> tuple[list[str | None], np.ndarray]:
    """The distinct categories in these rows, and each row's place among them."""
    coded = table.text(name).take(pa.array(rows)).dictionary_encode(null_encoding="encode")
    codes = coded.indices.to_numpy()
    words = [word and plain(word) for word in coded.dictionary.to_pylist()]
    if numbered:
        values = np.full(len(words), np.nan)
        values[codes] = table.numbers(name)[rows]
        words = [w if np.isnan(v) else spelled(v) for w, v in zip(words, values, strict=True)]
    index = {word: place for place, word in enumerate(dict.fromkeys(words))}
    return list(index), np.array([index[word] for word in words], dtype=np.int64)[codes]
