"""A table's cells as pandas would have given them to a user's model."""

from typing import Any

import numpy as np
import pyarrow as pa

from analysis.io.errors import InputError
from analysis.io.table import Table

_BOOLEANS = {"true": 1.0, "false": 0.0}


def label_key(value: Any) -> float | str:
    """Equal for 1, 1.0, "1" and True, which are one value in different files."""
    text = str(value).strip()
    try:
        return float(text)
    except ValueError:
        return _BOOLEANS.get(text.lower(), text)


def as_numbers(table: Table, name: str, file: str) -> np.ndarray:
    """[N] float64, NaN where missing."""
    values, invalid = np.array(table.numbers(name)), table.invalid_rows(name)
    if len(invalid):
        words = table.text(name).take(invalid).to_pylist()
        for row, key in zip(invalid, map(label_key, words), strict=True):
            if isinstance(key, str):
                raise InputError(
                    f"{table.cell(name, row)}, but {file} takes a number there. If your own code "
                    "encoded that column, put the encoded values in the table."
                )
            values[row] = key
    return values


def as_codes(table: Table, name: str, categories: list[Any]) -> np.ndarray:
    """[N] places among the categories, NaN for any other value."""
    by_key = {label_key(each): code for code, each in enumerate(categories)}
    by_text = {each: code for code, each in enumerate(categories)}  # 01 and 1 may both be there.
    words, rows = _distinct(table, name)
    codes = [
        np.nan if word is None else by_text.get(word, by_key.get(label_key(word), np.nan))
        for word in words
    ]
    return np.array(codes, float)[rows]


def as_words(table: Table, name: str) -> np.ndarray:
    """[N] strings, as `astype(str)` spells them: a missing value is "nan"."""
    words, rows = _distinct(table, name)
    return np.array(["nan" if word is None else word for word in words], object)[rows]


def _distinct(table: Table, name: str) -> tuple[list[str | None], np.ndarray]:
    """The distinct cells as text, and each row's place among them."""
    column = table.columns[name]
    if pa.types.is_boolean(column.type):
        return ["False", "True", None], np.asarray(column.cast(pa.int8()).fill_null(2))
    # Not stripped, and only an empty cell is missing: the model may know " a" and "None".
    cells = column.cast(pa.string()) if table.is_text(name) else table.text(name)
    coded = cells.dictionary_encode(null_encoding="encode")
    coded = coded.combine_chunks() if isinstance(coded, pa.ChunkedArray) else coded
    return [word or None for word in coded.dictionary.to_pylist()], coded.indices.to_numpy()
