"""Reads one CSV file of predictions or labels, as people and their tools save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from analysis.io.errors import InputError

_INDEX_HEADERS = {"", "unnamed: 0", "id", "index", "idx", "row"}
_LABEL_HEADERS = {"label", "labels", "true_label", "y_true", "truth"}
_MISSING = {"", "na", "n/a", "nan", "null", "?", "#n/a"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True, eq=False)
class TextTable:
    """A file's rows, as numbers where all are numbers and as text otherwise.

    Attributes:
        header: The columns' names, if the file surely has them.
        ids: The index column, if there was one.
        doubtful: The first row's cells if it could be a header, as the "0,1,2" of pandas is.
        likely_header: Whether a doubtful row also looks unlike the rows below it.
        labels: A column of true labels that stood beside the predictions.
    """

    path: Path
    values: np.ndarray
    header: list[str] | None = None
    ids: np.ndarray | None = None
    doubtful: list[str] | None = None
    likely_header: bool = False
    labels: np.ndarray | None = None

    def without_first_row(self) -> Self:
        return type(self)(self.path, self.values[1:], self.doubtful)


def read_table(path: Path, only_labels: bool = False) -> TextTable:
    """With `only_labels`, a column named like "label" is all that is read of the table."""
    lines, rows = _rows(path)
    first = rows[0]
    if _has_header(rows):
        return _from_named_columns(path, lines[1:], rows, only_labels)
    values = _convert(rows, lines, path)
    if values.dtype.kind == "U":
        doubtful = likely = not (values[1:] == first[0]).any()
    else:
        doubtful = first in ([str(i + start) for i in range(len(first))] for start in (0, 1))
        likely = doubtful and bool((values[1:] % 1 != 0).any())
    return TextTable(path, values, doubtful=first if doubtful else None, likely_header=likely)


def _has_header(rows: list[list[str]]) -> bool:
    first, below = rows[0], rows[1:50]
    if len(first) > 1 and any(
        cell.lower() in _INDEX_HEADERS | _LABEL_HEADERS for cell in first if cell
    ):
        return True
    if len(first) > 1 and not first[0] and _looks_like_an_index(rows):
        return True
    named = any(
        not _is_number(cell) and cell.lower() not in _MISSING
        for index, cell in enumerate(first)
        if below and all(_is_number(row[index]) for row in below)
    )
    return named and not any(map(_has_fraction, first))


def _from_named_columns(
    path: Path, lines: list[int], rows: list[list[str]], only_labels: bool
) -> TextTable:
    header, body = rows[0], rows[1:]

    def convert(columns: list[int]) -> np.ndarray:
        return _convert([[row[index] for index in columns] for row in body], lines, path)

    index = [i for i, name in enumerate(header) if name.lower() in _INDEX_HEADERS]
    kept = [i for i in range(len(header)) if i not in index]
    if not kept:
        raise InputError(f"{path} has only the index column {header[0]!r}.")
    # Of two, the first is the row number that pandas adds.
    ids = np.array([row[index[-1]].removesuffix(".0") for row in body]) if index else None
    truth, labels = [i for i in kept if header[i].lower() in _LABEL_HEADERS][:1], None
    if truth and only_labels:
        kept = truth
    elif truth and len(kept) > 1:
        kept, labels = [i for i in kept if i not in truth], convert(truth)
    return TextTable(path, convert(kept), [header[i] for i in kept], ids, labels=labels)


def _looks_like_an_index(rows: list[list[str]]) -> bool:
    ids = [row[0] for row in rows[1:]]
    return len(set(ids)) == len(ids) and not any(map(_has_fraction, ids))


def _has_fraction(cell: str) -> bool:
    return _is_number(cell) and not cell.isdigit()


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    if b"\0" in raw:
        raise InputError(f"{path} is not a text file in UTF-8, or in UTF-16 with a BOM.")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def _separator(lines: list[str], path: Path) -> str:
    sample = [line.strip(" ") for line in lines if line.strip()][-20:]
    for separator in "\t;|,":
        if sum(separator in line for line in sample) > len(sample) / 2:
            if separator == "," and _is_one_column_with_decimal_commas(lines):
                raise InputError(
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
    text = unicodedata.normalize("NFC", _decode(path))
    text = text.replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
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
            if cells and not cells[0].startswith(("# ", "sep=", "```")):
                numbered.append((reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    if not numbered:
        raise InputError(f"{path} is empty.")
    width = Counter(len(cells) for _, cells in numbered).most_common(1)[0][0]
    start = 0
    while _is_title(numbered[start : start + 50], width):
        start += 1
    for line, cells in numbered[start:]:
        if len(cells) != width:
            raise InputError(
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
        # A wider row right above numbers is the header of a column that is missing.
        return len(first) < width or not _is_number(rest[0][0])
    if width > 1:
        return False
    if numbered[1][0] > numbered[0][0] + 1 and first not in rest and rest[0] not in rest[1:]:
        return not _is_number(rest[0][0])  # An empty line parts it from the header.
    # In a single column of numbers, only the last line of text is the header.
    return not _is_number(rest[0][0]) and _is_number(rest[:5][-1][0])


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _convert(rows: list[list[str]], lines: list[int], path: Path) -> np.ndarray:
    if not rows:
        raise InputError(f"{path} has a header but no rows.")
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
            raise InputError(
                f"{path}, line {line}: the comma in {cell!r} could mark decimals or thousands. "
                "Save the file with decimal points and no thousands separators."
            )
        return np.array([[cell.replace(",", ".") for cell in row] for row in rows], dtype=float)
    missing = [(line, cell) for line, cell in words if cell.lower() in _MISSING]
    if missing or len(rows[0]) > 1 or len(words) < len(cells) / 10:
        # A first row of words is more likely the header than the fault.
        below = [(line, cell) for line, cell in words if line != lines[0]]
        all_words = len(rows[0]) > 1 and not any(map(_is_number, rows[0]))
        line, cell = (missing or (below if all_words else None) or words)[0]
        problem = "a missing value" if missing else "not a number"
        raise InputError(f"{path}, line {line}: {cell!r} is {problem}.")
    if all(cell.lower() in ("true", "false") for _, cell in cells[1:]):
        known = [[cell.lower() == "true"] for _, cell in cells if cell.lower() in ("true", "false")]
        return np.array(known, dtype=np.float64)
    return np.array(rows)
