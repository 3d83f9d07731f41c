"""One block of a text table, parsed by pyarrow.csv: which of its lines are records."""

import csv
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from analysis.io.errors import InputError

_SPACE = r"[\s\x{a0}\x{feff}]*"


def closed_length(text: str, separator: str) -> int:
    """How far the quotation marks are in order: up to one that starts a cell and never ends it.

    A cell of several lines must end at its closing mark. Else that mark is another row's.
    """
    if '"' not in text:
        return len(text)
    mark = re.escape(separator)
    inside_a_cell = rf'(?<=[^{mark}\n])"'
    one_line = r'"[^"\n]*+(?:""[^"\n]*+)*+"'
    several_lines = rf'"[^"]*+(?:""[^"]*+)*+"(?= *[{mark}\n])'
    found = re.match(rf'(?:[^"]++|{inside_a_cell}|{one_line}|{several_lines})*+', text)
    assert found is not None
    return found.end()


class Records:
    """Whole rows of text. Those of another width are padded or cut, and kept in `ragged`.

    Attributes:
        lines: The line that each row starts on.
    """

    def __init__(self, text: str, separator: str, width: int, line: int, source: str) -> None:
        self.separator, self.width, self.source = separator, width, source
        self.ragged: dict[int, list[str]] = {}
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{source}, line {line} holds a NUL byte. Is the file damaged?")
        self.columns = self._parse(text)
        count = len(self.columns[0])
        breaks: Any = np.zeros(count, np.int64)
        if '"' in text and text.count("\n") > count:
            breaks = sum(pc.count_substring(column, "\n").to_numpy() for column in self.columns)
        self.lines = line + np.arange(count) + np.cumsum(breaks) - breaks
        for row in np.flatnonzero(breaks).tolist():
            if self._joins_rows(row):
                raise InputError(f"{source}, line {self.lines[row]}: a quotation mark stays open.")

    def __len__(self) -> int:
        return len(self.lines)

    def _parse(self, text: str) -> list[pa.Array]:
        separator = self.separator
        if not separator.isascii():  # The parser takes one byte.
            text, separator = text.replace(separator, "\x1f"), "\x1f"

        def set_aside(row: Any) -> str:
            self.ragged[row.number - 1] = next(csv.reader([row.text], delimiter=separator)) or [""]
            return "skip"

        content = text.encode() or b"\n"
        schema = pa.schema((str(place), pa.string()) for place in range(self.width))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=schema.names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, check_utf8=False),
        )
        columns = table.columns
        if self.ragged:
            regular = np.delete(np.arange(len(table) + len(self.ragged)), list(self.ragged))
            order = np.argsort(np.append(regular, list(self.ragged)), kind="stable")
            for place, column in enumerate(columns):
                extra = ["".join(cells[place : place + 1]) for cells in self.ragged.values()]
                columns[place] = pa.chunked_array([*column.chunks, extra]).take(order)
        return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in columns]

    def _joins_rows(self, row: int) -> bool:
        """Whether a cell of several lines is rather whole rows, between two stray marks."""
        lines = self.separator.join(self.row(row)).split("\n")
        # Tabs are rare in prose, so there even two lines of two cells tell.
        tabbed = self.separator == "\t" and self.width > 1
        if tabbed and all(line.count("\t") == self.width - 1 for line in lines):
            return True
        inner = lines[1:-1]
        if self.width <= 2 or self.separator == " " or not inner:
            return False
        return all(line.count(self.separator) >= self.width - 1 for line in inner)

    def row(self, row: int) -> list[str]:
        cells = self.ragged.get(row) or [column[int(row)].as_py() for column in self.columns]
        return [cell.strip() for cell in cells]

    def rows_like(self, patterns: Sequence[str]) -> list[int]:
        """The rows whose cells all match their column's regular expression."""
        rows = None
        for column, pattern in zip(self.columns, patterns, strict=True):
            cells = column if rows is None else column.take(rows)
            matches = pc.match_substring_regex(cells, rf"^{_SPACE}{pattern}{_SPACE}$")
            found = np.flatnonzero(matches)
            rows = found if rows is None else rows[found]
            if len(rows) == 0:
                break
        return [] if rows is None else rows.tolist()

    def keep(self, wanted: np.ndarray) -> None:
        """Leaves only the rows where `wanted` is true."""
        self.ragged = {}
        if not wanted.all():
            self.lines = self.lines[wanted]
            self.columns = [column.filter(wanted) for column in self.columns]
