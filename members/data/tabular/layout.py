"""Works out how a text table is laid out, from its first lines."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from members.data.tabular.numbers import looks_numeric
from members.data.tabular.table import MISSING, folded, tidy_name

Record = tuple[int, list[str]]
"""The line that a row starts on, and its cells."""

SEPARATORS = ("\t", ";", "|", ",", " ")  # Ties go to the first: 1,5;2,5 has two cells.
_SAMPLE_ROWS = 200


@dataclass
class Layout:
    first_line: int
    """Of the header or, without one, of the data."""
    header: list[str] | None
    width: int


def records(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Record]:
    """Every row that is not empty."""
    if separator == " ":
        lines = (line.strip(" \t\n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = first_line
    for cells in reader:
        if cells and (cells[0].strip() or "".join(cells).strip()):
            yield line, cells
        line = first_line + reader.line_num


def sample(text: str, separator: str, first_line: int) -> list[Record]:
    rows = itertools.islice(
        records(io.StringIO(text[:20_000_000]), separator, first_line), _SAMPLE_ROWS
    )
    return [(line, [cell.strip() for cell in cells]) for line, cells in rows]


def find_separator(text: str, expected: Collection[str]) -> str:
    """The separator that gives most rows one width, and the header the expected names."""
    wanted = {folded(name) for name in expected}

    def fit(separator: str) -> tuple[bool, int]:
        rows = [cells for _, cells in sample(text, separator, 1) if not is_remark(cells)]
        width, count = _usual_width(rows)
        named = any(len(row) >= width - 1 and _mentions(row, wanted) for row in rows[:30])
        spaced = separator == " " and any(re.search(r"[,;|\t]$", row[0]) for row in rows[-3:])
        if spaced or (width < 2 and not named) or (count <= len(rows) / 2 and len(rows) > 20):
            return False, 0
        return named, count - (width < 2) * (separator != ",")

    head = text[:1_000_000]
    fits = {s: fit(s) for s in SEPARATORS if s in head or s == ","}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best][1] else ","


def find_layout(
    rows: list[Record], header: bool | None, expected: Collection[str], titles: bool
) -> Layout:
    """Finds the table below any title, and whether its first row names the columns.

    Args:
        rows: the first rows of the file.
        header: what the user declared, if anything.
        expected: column names, any of which gives the header away.
        titles: whether there may be lines above the table.
    """
    body = [cells for _, cells in rows if not is_remark(cells)] or [rows[0][1]]
    width, _ = _usual_width(body)
    full = [cells for cells in body if len(cells) == width]
    columns = list(zip(*full[len(full) // 2 :], strict=True))
    numeric = [place for place, cells in enumerate(columns) if _mostly_numbers(cells)]
    used = sum(any(row[place] for row in full) for place in range(width))

    def is_data(cells: list[str]) -> bool:
        values = [cells[p] for p in numeric if p < len(cells) and cells[p] not in MISSING]
        return len(cells) >= used and bool(values) and all(map(looks_numeric, values))

    def is_title(cells: list[str], below: list[str]) -> bool:
        filled = sum(map(bool, cells))
        if is_data(cells):
            return False
        if is_remark(cells) or (filled == 1 and cells[0] and used > 1):
            return True
        # A short or gappy row straight above the data is a header, and is judged as one.
        return (filled < used or len(cells) > width) and not (is_data(below) and filled > used / 2)

    wanted = {folded(name) for name in expected} if header is not False else set()
    padded = [cells for _, cells in rows] + [[]]
    candidates = range(min(len(rows), 50) if titles else 1)
    mentions = [p for p in candidates if _mentions(padded[p], wanted)]
    start = next((p for p in mentions if sum(map(bool, padded[p])) > used / 2), None)
    if start is not None:
        header = True
    elif numeric:
        start = next((p for p in candidates if not is_title(padded[p], padded[p + 1])), 0)
    else:
        start = next((p for p in candidates if sum(map(bool, padded[p])) >= min(2, used)), 0)
    line, first = rows[start]
    if header is None:
        below = [cells for cells in padded[start + 1 :] if len(cells) == width]
        header = _counts_columns(first) or not (
            is_data(first) if numeric else _recurs(first, below)
        )
    return Layout(line, first if header else None, width)


def find_units(rows: list[Record], start: int) -> Record | None:
    """The first row from line `start` on, if it has units such as kg or - above all numbers."""
    first, *below = [row for row in rows if row[0] >= start] or [(0, [])]
    full = [cells for _, cells in below if len(cells) == len(first[1])]
    if len(full) < 3:
        return None
    units = []
    for cell, column in zip(first[1], zip(*full, strict=True), strict=True):
        if cell and (cell in column or re.match(r"[-+]?[.,]?\d(?!/\D)|(?i:[-+]?inf)", cell)):
            return None
        if _mostly_numbers(column) and (cell == "-" or cell not in MISSING):
            units.append(cell)
    return first if units and not any(map(looks_numeric, units)) else None


def is_remark(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:]) and cells[0] not in MISSING


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    widths = Counter(map(len, reversed(rows)))  # In a tie, trust the rows furthest from a title.
    return widths.most_common(1)[0] if widths else (0, 0)


def _mentions(cells: list[str], wanted: set[str]) -> bool:
    return bool(wanted) and any(folded(tidy_name(cell)) in wanted for cell in cells)


def _mostly_numbers(cells: Iterable[str]) -> bool:
    filled = [cell for cell in cells if cell not in MISSING]
    return bool(filled) and sum(map(looks_numeric, filled)) >= 0.9 * len(filled)


def _counts_columns(cells: list[str]) -> bool:
    """Whether this is the header 0,1,2,... that pandas writes for an array."""
    count = [cell for cell in cells if looks_numeric(cell)]
    return len(count) >= 3 and count == [str(place) for place in range(len(count))]


def _recurs(first: list[str], below: list[list[str]]) -> bool:
    """Whether a row of words is data: its words then come up again in their columns."""
    columns = zip(first, zip(*below, strict=True), strict=False)
    return not below or any(cell and cell in column for cell, column in columns)
