"""Reads one CSV file of predictions or labels, as people and their tools save them."""

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from analysis.errors import AnalysisError

_INDEX_HEADERS = {"", "unnamed: 0", "id", "index", "idx", "row"}
_MISSING = {"", "na", "n/a", "nan", "null", "?", "#n/a"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True, eq=False)
class TextTable:
    """A file's rows, as numbers where all are numbers and as text otherwise.

    Attributes:
        header: The columns' names, if the file surely has them.
        ids: The leading index column, if there was one.
        doubtful: The first row's cells if it could be a header, as the "0,1,2" of pandas is.
        likely_header: Whether a doubtful row also looks unlike the rows below it.
    """

    path: Path
    values: np.ndarray
    header: list[str] | None = None
    ids: np.ndarray | None = None
    doubtful: list[str] | None = None
    likely_header: bool = False

    def without_first_row(self) -> Self:
        return type(self)(self.path, self.values[1:], self.doubtful)


def read_table(path: Path) -> TextTable:
    lines, rows = _rows(path)
    first, below = rows[0], rows[1:50]
    numeric = [bool(below) and all(_is_number(row[i]) for row in below) for i in range(len(first))]
    indexed = len(first) > 1 and first[0].lower() in _INDEX_HEADERS
    named = any(
        is_numeric and not _is_number(cell) and cell.lower() not in _MISSING
        for cell, is_numeric in zip(first, numeric, strict=True)
    )
    if (indexed and first[0]) or named or (indexed and _looks_like_an_index(rows)):
        ids = np.array([row[0] for row in rows[1:]]) if indexed else None
        body = [row[1:] for row in rows[1:]] if indexed else rows[1:]
        return TextTable(path, _convert(body, lines[1:], path), first[indexed:], ids)

    values = _convert(rows, lines, path)
    if values.dtype.kind == "U":
        doubtful = likely = not (values[1:] == first[0]).any()
    else:
        doubtful = first in ([str(i + start) for i in range(len(first))] for start in (0, 1))
        likely = doubtful and bool((values[1:] % 1 != 0).any())
    return TextTable(path, values, doubtful=first if doubtful else None, likely_header=likely)


def _looks_like_an_index(rows: list[list[str]]) -> bool:
    ids = [row[0] for row in rows[1:]]
    return len(set(ids)) == len(ids) and not any(map(_has_fraction, ids))


def _has_fraction(cell: str) -> bool:
    return _is_number(cell) and not cell.isdigit()


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise AnalysisError(f"Cannot read {path}: {error.strerror}.") from error
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    if b"\0" in raw:
        raise AnalysisError(f"{path} is not a text file in UTF-8, or in UTF-16 with a BOM.")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def _separator(lines: list[str], path: Path) -> str:
    sample = [line.strip(" ") for line in lines if line.strip()][-20:]
    for separator in "\t;|,":
        if sum(separator in line for line in sample) > len(sample) / 2:
            if separator == "," and _is_one_column_with_decimal_commas(lines):
                raise AnalysisError(
                    f"{path}: {sample[-1]!r} could be two columns, or one number with a decimal "
                    "comma. Save the file with decimal points."
                )
            return separator
    spaced = sum(len(line.split()) > 1 and all(map(_is_number, line.split())) for line in sample)
    return " " if spaced > len(sample) / 2 else ","


def _is_one_column_with_decimal_commas(lines: list[str]) -> bool:
    body = [line.strip() for line in lines[1:200] if line.strip()]
    wide = [line for line in body if re.fullmatch(r"[+-]?\d+,\d{2,}", line)]
    return len(wide) > len(body) / 2 and ("," not in lines[0] or lines[0][:1].isdigit())


def _rows(path: Path) -> tuple[list[int], list[list[str]]]:
    """The line numbers and cells of the table, without titles, comments and empty rows."""
    text = _decode(path).replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
    lines = [line.rstrip("\n") for line in io.StringIO(text, newline=None)]
    separator = _separator(lines, path)
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    numbered = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith(("# ", "sep=")):
                numbered.append((reader.line_num, cells))
    except csv.Error as error:
        raise AnalysisError(f"{path}, line {reader.line_num}: {error}.") from error
    if not numbered:
        raise AnalysisError(f"{path} is empty.")
    width = Counter(len(cells) for _, cells in numbered).most_common(1)[0][0]
    start = 0
    while _is_title(numbered[start : start + 6], width):
        start += 1
    for line, cells in numbered[start:]:
        if len(cells) != width:
            raise AnalysisError(
                f"{path}, line {line}, has {len(cells)} values where the other lines have "
                f"{width}. Is one missing, or the file truncated?"
            )
    return [line for line, _ in numbered[start:]], [cells for _, cells in numbered[start:]]


def _is_title(numbered: list[tuple[int, list[str]]], width: int) -> bool:
    """Whether the first of these rows is text that stands above the header."""
    first, *rest = (cells for _, cells in numbered)
    if not rest or _is_number(first[0]):
        return False
    if len(first) != width:
        return True
    # In a single column of numbers, only the last line of text is the header.
    return width == 1 and not _is_number(rest[0][0]) and _is_number(rest[-1][0])


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _convert(rows: list[list[str]], lines: list[int], path: Path) -> np.ndarray:
    if not rows:
        raise AnalysisError(f"{path} has a header but no rows.")
    try:
        return np.array(rows, dtype=np.float64)
    except ValueError:
        pass
    cells = [(line, cell) for line, row in zip(lines, rows, strict=True) for cell in row]
    words = [(line, cell) for line, cell in cells if not _is_number(cell)]
    if not words:
        commas = [(line, cell) for line, cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
        if any("." in cell for _, cell in cells) or all(_THOUSANDS.fullmatch(c) for _, c in commas):
            line, cell = next(each for each in cells if "," in each[1])
            raise AnalysisError(
                f"{path}, line {line}: the comma in {cell!r} could mark decimals or thousands. "
                "Save the file with decimal points and no thousands separators."
            )
        return np.array([[cell.replace(",", ".") for cell in row] for row in rows], dtype=float)
    missing = [(line, cell) for line, cell in words if cell.lower() in _MISSING]
    if missing or len(rows[0]) > 1 or len(words) < len(cells) / 10:
        line, cell = (missing or words)[0]
        problem = "a missing value" if missing else "not a number"
        raise AnalysisError(f"{path}, line {line}: {cell!r} is {problem}.")
    if all(cell.lower() in ("true", "false") for _, cell in cells[1:]):
        known = [[cell.lower() == "true"] for _, cell in cells if cell.lower() in ("true", "false")]
        return np.array(known, dtype=np.float64)
    return np.array(rows)
