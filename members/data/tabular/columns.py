"""How one column of a table becomes model inputs."""

import itertools
import json
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io import values as parsing
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.spelling import plain, spelled
from analysis.io.table import MISSING, MISSING_LABELS, Table
from analysis.io.text import listed, quoted
from members.data.encoder import Stored
from members.data.tabular.lookalikes import respellings

MAX_CATEGORIES = 1_000
"""Per column, with one input each."""
MAX_ONE_HOT = 100
"""A column with more categories is embedded, if the model can do that."""
_LONG_TAIL = 2.0
"""The skewness from which a column is compressed."""


class NumberColumn(Stored):
    """One input, (asinh(x / knee) - mean) * gain, and a flag if train had missing values."""

    kind: Literal["number", "date", "time"] = "number"
    name: str
    fill: float = 0.0
    flag_blanks: bool = False
    knee: float | None = None
    """Well above it values are on a log scale. None leaves them as they are."""
    mean: float = 0.0
    gain: float = 1.0
    day_first: bool = False
    unit: str = ""
    """What the training values carried, such as kg or $."""

    @property
    def width(self) -> int:
        return 1 + self.flag_blanks

    def fitted(self, table: Table, rows: np.ndarray, scaling: str) -> Self:
        values = self.values(table, self.name)[rows]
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
        values = self.values(table, name)[rows]
        if self.kind == "number":
            check_units(table, name, self.unit, diagnostics)
        missing = np.isnan(values)
        scaled = (self._compressed(np.where(missing, self.fill, values)) - self.mean) * self.gain
        if len(huge := np.flatnonzero(np.abs(scaled) > 1e30)):
            raise InputError(f"{table.cell(name, rows[huge[0]])}, which is too large to use.")
        out[:, 0] = scaled
        if self.flag_blanks:
            out[:, 1] = missing

    def _compressed(self, values: np.ndarray) -> np.ndarray:
        return values if self.knee is None else np.arcsinh(values / self.knee)

    def values(self, table: Table, name: str) -> np.ndarray:
        """[N] float64 before scaling, NaN where missing."""
        if self.kind == "number":
            few = len(table.invalid_rows(name)) and len(table.text(name).unique()) <= MAX_CATEGORIES
            return finite_numbers(table, name, "make it data.categorical" if few else "")
        if self.kind == "date" and pa.types.is_temporal(table.columns[name].type):
            return parsing.parse_days(table.columns[name])
        text = table.text(name)
        if self.kind == "time":
            values, example = parsing.parse_hours(text), "a time like 13:08"
        else:
            day_first = parsing.day_comes_first(text)
            values = parsing.parse_days(text, self.day_first if day_first is None else day_first)
            example = "a date like 2024-12-31"
        if len(invalid := np.flatnonzero(np.isnan(values) & np.asarray(text.is_valid()))):
            raise _invalid_cells(table, name, invalid, example, "name the column in data.drop")
        return values


def finite_numbers(table: Table, name: str, remedy: str = "") -> np.ndarray:
    """Like table.numbers, but refuses a cell that is neither missing nor a finite number."""
    if len(invalid := table.invalid_rows(name)):
        raise _invalid_cells(table, name, invalid, "a finite number", remedy)
    return table.numbers(name)


def _invalid_cells(
    table: Table, name: str, rows: np.ndarray, wanted: str, remedy: str
) -> TableError:
    remedies = [remedy] * bool(remedy)
    if len(words := table.text(name).take(rows).unique().to_pylist()) <= 10:
        # data.missing replaces the defaults, so the advice repeats those that the table uses.
        known = _missing_in_use(table.whole or table) if table.missing is None else table.missing
        remedies.insert(
            0, f"set data.missing to {json.dumps([*words, *known], ensure_ascii=False)}"
        )
    hint = f"Or {', or '.join(remedies)}." * bool(remedies)
    return TableError(f"{table.cell(name, rows[0])}, which is not {wanted}. Correct it.", hint)


def _missing_in_use(table: Table) -> list[str]:
    found = set()
    for name in filter(table.is_text, table.columns):
        words = table.text(name, missing=[""]).unique()
        of_numbers = parsing.fraction_matching(words, r"\d") > 0.5
        found |= set(MISSING if of_numbers else MISSING_LABELS) & set(words.to_pylist())
    return sorted(found)


def word_units(table: Table, name: str) -> list[str]:
    """The units of a column such as kg, which unlike $ and % may also make it words."""
    return sorted(unit for unit in table.units(name) if parsing.is_word(unit))


def check_units(table: Table, name: str, expected: str, diagnostics: Diagnostics) -> None:
    """Reports a column of numbers whose units differ among its rows, or from training's."""
    found, about = table.units(name), f"{table.source}: column {quoted(name)}"
    if word_units(table, name) not in ([], [expected]):
        trained = quoted(expected) if expected else "no unit"
        raise InputError(f"{about} is in {listed(found - {''})}, and training had {trained}.")
    if len(units := sorted((found | {expected}) - {""})) > 1 or {"", "%"} <= found:
        mixed = listed(units) if len(units) > 1 else "percentages and plain numbers"
        diagnostics.warn(f"{about} mixes {mixed}, which were not converted. Use one unit.")


def unit_of(table: Table, name: str) -> str:
    """The one unit of a column, or "" if it has none or several."""
    units = word_units(table, name) or list(table.units(name) - {""})
    return units[0] if len(units) == 1 else ""


def is_code(table: Table, name: str) -> bool:
    """Whether a column holds whole numbers with leading zeros, as postcodes do."""
    values = table.numbers(name)
    if not table.is_text(name) or np.any(values < 0) or np.any(values > np.floor(values)):
        return False
    return parsing.fraction_matching(table.columns[name].unique(), r"^\s*0\d+\s*$") > 0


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
        index = _positions(words, self.categories)
        places = np.array([index.get(word, -1) for word in words], dtype=np.int64)[codes]
        seen = np.flatnonzero(places >= 0)
        out[seen, places[seen]] = 1
        if unseen := [word for word in words if word is not None and word not in index]:
            diagnostics.warn(
                f"Column {quoted(name)} holds categories that training did not see, which count "
                f"as none of the known ones: {listed(unseen, 3)}."
            )


class EmbeddedColumn(Stored):
    """One input that holds a code: from 1 for `categories`, and 0 for rare, missing or new ones."""

    kind: Literal["embedded"] = "embedded"
    name: str
    categories: list[str]
    numbered: bool = False

    @property
    def width(self) -> int:
        return 1

    def write(
        self, out: np.ndarray, table: Table, name: str, rows: np.ndarray, diagnostics: Diagnostics
    ) -> None:
        words, codes = category_codes(table, name, rows, self.numbered)
        index = _positions(words, self.categories)
        out[:, 0] = np.array([index.get(word, -1) + 1 for word in words])[codes]
        unknown = np.array([word is not None and word not in index for word in words], bool)
        # Some such values are normal in a column of so many.
        if unknown[codes].sum() > len(rows) / 2:
            diagnostics.warn(
                f"Most values of column {quoted(name)} were rare or unseen in training, and count "
                f"as none of the known ones: {listed(itertools.compress(words, unknown), 3)}."
            )


def _positions(words: list[str | None], categories: Sequence[str | None]) -> dict[str | None, int]:
    """Of each category, and of the words that are other spellings of one."""
    index = {category: place for place, category in enumerate(categories)}
    matches = respellings(filter(None, words), filter(None, categories))
    return index | {word: index[known] for word, known in matches.items()}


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
