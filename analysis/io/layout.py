"""Finds a text table's separator and header, from its first rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from analysis.io.spelling import folded
from analysis.io.table import MISSING
from analysis.io.values import looks_numeric

Rows = dict[int, list[str]]
"""Cells by the line that their row starts on, from 0."""


class Layout(NamedTuple):
    header: int | None
    """Its line, like the next two."""
    units: int | None
    data: int
    width: int
    numeric: list[int]
    """The columns that hold numbers."""


def first_rows(text: str, separator: str) -> Rows:
    """Up to 200 rows that are not empty, with their cells trimmed."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: Rows = {}
    line = 0
    for cells in itertools.takewhile(lambda _: len(rows) < 200, reader):
        if any(cells := [cell.strip() for cell in cells]):
            rows[line] = cells
        line = reader.line_num
    return rows


def is_remark(cells: list[str], width: int) -> bool:
    """Whether a row is a # comment or a Markdown fence, and not a value such as #ff0000."""
    if re.match(r"#($|[ #])|```", cells[0]):
        return len(cells) != width or not any(cells[1:])
    return cells[0].startswith("#") and len(cells) == 1 != width


def find_separator(text: str, candidates: str, expected: Collection[str]) -> str:
    """The separator that gives the most rows one width."""

    def score(separator: str) -> int:
        sample = re.sub("(?m)^ +| +$", "", text) if separator == " " else text
        rows = [r for r in first_rows(sample, separator).values() if not is_remark(r, 0)] or [[]]
        width, count = Counter(map(len, reversed(rows))).most_common(1)[0]
        if separator == " ":  # Spaces also stand in names, dates and titles.
            cells = next(row for row in reversed(rows) if len(row) == width)
            named = any(_mentions(row, expected) and len(row) == width for row in rows)
            numbers = sum(map(looks_numeric, cells))
            headed = numbers > sum(map(looks_numeric, rows[0]))
            plain = numbers > 1 or named or (count == len(rows) and (width > 2 or headed))
            count *= plain and not any(re.search(r"[,;|\t]$|[;|\t].", cell) for cell in cells)
        return count * (width > 1 and (count > len(rows) / 2 or len(rows) <= 20 * (count > 1)))

    if re.match(r"( *[-+\d.]+ {2,}[-+\d.]+\s.*\n){2}", text):  # Aligned, perhaps with tabs.
        return " "
    scores = {separator: score(separator) for separator in candidates if separator in text}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def find_layout(rows: Rows, header: bool | None, expected: Collection[str], titles: bool) -> Layout:
    """Finds the header below any title, and the first row of data.

    Args:
        rows: the first rows of the file.
        header: whether there is one, if the user said.
        expected: column names, any of which gives the header away.
        titles: whether there may be lines above the table.
    """
    body = [cells for cells in rows.values() if not is_remark(cells, 0)] or list(rows.values())
    width = Counter(map(len, reversed(body))).most_common(1)[0][0]
    full = [cells for cells in body if len(cells) == width]
    columns = [Counter(column) for column in zip(*full, strict=True)]
    lower = zip(*full[len(full) // 2 :], strict=True)
    numeric = [place for place, cells in enumerate(lower) if _mostly_numbers(cells)]
    used = sum(any(column) for column in columns)

    def filled(line: int) -> int:
        return len(set(rows[line]) - {""})

    def is_data(cells: list[str]) -> bool:
        values = [cells[p] for p in numeric if p < len(cells) and cells[p] not in MISSING]
        if len(cells) < used or is_remark(cells, width) or not all(map(looks_numeric, values)):
            return False
        again = (cell and seen[cell] > 1 for cell, seen in zip(cells, columns, strict=False))
        return bool(values) or (any(again) and not _counts_columns(cells))

    def is_title(line: int) -> bool:
        cells = rows[line]
        if cells[0] == "#" and len(cells) == width + 1:  # The header of numpy.savetxt.
            return False
        lone = used > 1 and cells[0] and not any(cells[1:])
        return bool(lone) or is_remark(cells, width) or len(cells) < used - 1 + (len(cells) == 1)

    lines = list(rows)[: 50 if titles else 1]
    solid = (n for n in lines if is_data(rows[n]) and sum(map(bool, rows[n])) > used / 2)
    data = next(solid, lines[-1] + 1)
    named = [n for n in lines if _mentions(rows[n], expected) and header is not False]
    # Below the first row of numbers, a name may as well be a value, as with the target y of y/n.
    late = [n for n in named if n == data or filled(n) > used / 2][:1]
    named = [n for n in named if n < data and not is_title(n)] or late
    wordy = [n for n in lines if n < data and not is_data(rows[n]) and not is_title(n)]
    wordy = wordy if data in rows else wordy[:1]
    # Of rows that are equally full, a title has an empty line below it, and units come second.
    found = max(named or wordy, key=lambda n: (filled(n), n + 1 in rows), default=None)
    if found is None or (not named and len(rows) == 1):
        found = next((n for n in lines if is_data(rows[n]) or not is_title(n)), lines[0])
        header = _counts_columns(rows[found]) if header is None else header
    if header is False:
        return Layout(None, None, found, width, numeric)
    below = next((n for n in rows if n > found), found)
    if len(full) > 4 and len(rows[below]) == width and _are_units(rows[below], columns, numeric):
        return Layout(found, below, below + 1, width, numeric)
    return Layout(found, None, below + (below == found), width, numeric)


def _are_units(cells: list[str], columns: list[Counter[str]], numeric: list[int]) -> bool:
    """Whether a row has units such as kg or - above the numbers, and nothing that could be data."""
    for cell, seen in zip(cells, columns, strict=True):
        if cell and (seen[cell] > 1 or re.match(r"[-+]?[.,]?\d(?!/\D)|(?i:[-+]?inf)", cell)):
            return False
    units = [cells[p] for p in numeric if cells[p] == "-" or cells[p] not in MISSING]
    return bool(units) and not any(map(looks_numeric, units))


def _mentions(cells: list[str], names: Collection[str]) -> bool:
    return bool(names) and not set(map(folded, names)).isdisjoint(map(folded, cells))


def _mostly_numbers(cells: Iterable[str]) -> bool:
    numeric = [looks_numeric(cell) for cell in cells if cell not in MISSING]
    return bool(numeric) and sum(numeric) >= 0.9 * len(numeric)


def _counts_columns(cells: list[str]) -> bool:
    """Whether this is the header 0,1,2,... that pandas writes for an array."""
    count = [cell for cell in cells if looks_numeric(cell)]
    return len(count) >= 3 and count == [str(place) for place in range(len(count))]
