"""Arrow columns as CSV or TSV, in which a spreadsheet runs no formula."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = "^([\t\r\n]|[\\s\\pZ\v\x1c-\x1f\x85]*[-=+@\uff0b\uff0d\uff1d\uff20])"
_NUMBER = r"^[-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_TEXT = pa.large_string()


def csv_header(names: list[str], separator: str) -> bytes:
    return csv_rows([pa.array([name], _TEXT) for name in names], separator)


def csv_rows(columns: list[pa.Array], separator: str) -> bytes:
    """One line for each row. Arrow's own writer would quote all text, and write 1.0 as 1."""
    cells = [_cells(column) for column in columns]
    texts = [place for place, column in enumerate(columns) if not _is_number(column.type)]
    # A spreadsheet may split at a semicolon or a tab, and so start a cell in the middle of a text.
    splits = any(pc.any(_matches(cells[place], "[;,\t\r]")).as_py() for place in texts)
    for place in texts:
        own = _without_formulas(cells[place])
        quoted = _joined(['"', pc.replace_substring(own, '"', '""'), '"'])
        cells[place] = quoted if splits else pc.if_else(_matches(own, '["\n]'), quoted, own)
    lines = _joined([_joined(cells, separator), "\n"])
    _, offsets, content = lines.buffers()
    return content[: np.frombuffer(offsets, np.int64)[len(lines)]].to_pybytes()


def _is_number(kind: pa.DataType) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(check(kind) for check in checks)


def _cells(column: pa.Array) -> pa.Array:
    """As Python spells the values, and empty where one is missing."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _cells(column.dictionary_decode())
    if pa.types.is_boolean(kind):
        cells = pc.if_else(column, "True", "False")
    elif pa.types.is_floating(kind):
        cells = pc.if_else(pc.is_nan(column), None, column.cast(_TEXT))
        whole = pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))
        cells = pc.if_else(whole, _joined([cells, ".0"]), cells)
    elif pa.types.is_integer(kind) or kind in (pa.string(), _TEXT):
        cells = column
    else:
        cells = pa.array([_spelled(value) for value in column.to_pylist()], _TEXT)
    return cells.cast(_TEXT).fill_null("")


def _spelled(value: object) -> str | None:
    if isinstance(value, list | dict):  # Such as a set of classes.
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)


def _without_formulas(cells: pa.Array) -> pa.Array:
    """With a leading apostrophe, a spreadsheet shows a formula instead of running it."""
    risky = pc.and_not(_matches(cells, _FORMULA), _matches(cells, _NUMBER))
    risky = pc.and_(risky, pc.greater(pc.utf8_length(cells), 1))
    return pc.if_else(risky, _joined(["'", cells]), cells)


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)


def _joined(parts: list[pa.Array | str], separator: str = "") -> pa.Array:
    typed = [pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*typed, pa.scalar(separator, _TEXT))
