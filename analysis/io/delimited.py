"""Reads CSV, TSV and the like, as people and spreadsheets save them, with PyArrow's parser."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from analysis.io import layout
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.table import Table, from_columns, require_columns
from analysis.io.text import counted, listed, quoted
from analysis.io.values import fraction_matching, looks_numeric, parse_numbers

_SAMPLE = 2**21
_SPACE = r"[\s\x{a0}\x{feff}]*"
_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum(me)?:?")


@dataclass(frozen=True)
class ReadOptions:
    """What is known of a table beforehand. The first five are the keys of the config's `data:`."""

    header: bool | None = None
    skip_lines: int | None = None
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    expected: Sequence[str] = ()
    """Column names, which help to find the header."""
    code_page: str | None = None
    """For text that is not Unicode."""
    separators: str = "\t;|, "
    """The candidates. Ties go to the first: 1,5;2,5 has two cells."""


def read_delimited(text: str, source: str, options: ReadOptions, said: Diagnostics) -> Table:
    """Every cell as text."""
    text, separator, skipped = _regular(text, options)
    head = text[: text.find("\n", _SAMPLE) + 1 or None]
    if not (rows := layout.first_rows(head, separator)):
        raise InputError(f"{source} is empty.")
    require_columns(max(map(len, rows.values())), source)
    found = layout.find_layout(rows, options.header, options.expected, options.skip_lines is None)
    if (top := found.data if found.header is None else found.header) > min(rows):
        title = quoted(" ".join(rows[min(rows)]).strip())
        above = counted(top + skipped, "line")
        said.note(f"{source}: skipped {above} above the table, from {title} (data.skip_lines).")
    if found.units is not None:
        units = quoted(separator.join(rows[found.units]))
        said.warn(f"{source}: skipped line {found.units + skipped + 1}, {units}, as units.")
    header = [] if found.header is None else _header(rows, found, source, skipped)
    content = "".join(text.split("\n", found.data)[found.data :]).encode()
    del text
    body = _Body(content, separator, len(header) or found.width, found.data + skipped + 1, source)
    del content
    empty_rows = body.keep_data(header, 0 in found.numeric, said)

    # Separators at either end of every line leave columns with neither name nor content.
    names, cells = header or [""] * body.width, body.columns
    kept = [p for p, name in enumerate(names) if name or fraction_matching(cells[p], r"\S")]
    last = max(p for p in range(body.width) if names[p] or not header)
    if spilled := [f"Unnamed: {p}" for p in kept if p > last and "" in cells[p][:999].to_pylist()]:
        said.warn(
            f"{source}: some rows spill past {quoted(names[last])} into {listed(spilled, 3)}. If "
            f"an unquoted {separator!r} shifted their cells, the columns are mixed up."
        )
    kept = kept if header else list(range(kept[-1] + 1))
    table = from_columns(source, [names[p] if header else p for p in kept], map(cells.pop, kept))
    return replace(
        table,
        lines=body.lines,
        header_line=None if found.header is None else found.header + skipped + 1,
        separator=separator,
        empty_rows=empty_rows,
        empty_last_columns=0 if header else body.width - len(kept),
    )


def _regular(text: str, options: ReadOptions) -> tuple[str, str, int]:
    """The text in the form that the parser knows, its separator, and the lines cut off above."""
    text = (re.sub("\r+\n|\r", "\n", text) if "\r" in text else text).rstrip("\x1a\0\n") + "\n"
    skipped, separator = options.skip_lines or 0, options.separator
    text = "".join(text.split("\n", skipped)[skipped:])
    if hint := re.match(r'"?sep=(.)"?\1*\n', text):  # Excel's own.
        text, separator, skipped = text[hint.end() :], separator or hint[1], skipped + 1
    # A spreadsheet that did not know the separator saves each row as one quoted cell.
    if re.match(r".*[,;\t]", text) and re.fullmatch(r'(?:(?:"(?:[^"\n]++|"")*+")?\n)*+', text):
        text = re.sub(r'(?m)^"|"$|"(")', r"\1", text)
    separator = separator or layout.find_separator(
        text[: _SAMPLE // 2], options.separators, options.expected
    )
    if separator == " ":
        text = re.sub(r"(?m)^ +| +$|(?<= ) +", "", text.replace("\t", " "))
    elif ' "' in text:  # A quotation mark counts only at the very start of a cell.
        mark = re.escape(separator)
        text = re.sub(rf'{mark} +(?="(?!")|""[{mark}\n])', lambda _: separator, text)
    return text, separator, skipped


def _header(rows: layout.Rows, found: layout.Layout, source: str, skipped: int) -> list[str]:
    """A name, perhaps empty, for each cell of a row."""
    assert found.header is not None
    header = rows[found.header]
    below = [cells for line, cells in rows.items() if line >= found.data]
    if header[0] == "#" and len(header) == found.width + 1:
        return header[1:]  # As numpy.savetxt writes it.
    if not any(any(cells[len(header) :]) for cells in below if len(cells) == found.width):
        return header + [""] * (found.width - len(header))
    first = [cells[0] for cells in below]
    row_names = 0 not in found.numeric or first == [str(n + 1) for n in range(len(first))]
    if len(header) == found.width - 1 and row_names and len(set(first)) == len(first) > 1:
        return ["", *header]  # R writes no name above its row names.
    raise TableError(
        f"{source}, line {found.header + skipped + 1}: the header has "
        f"{counted(len(header), 'name')}, but the rows have {found.width} cells.",
        "Look for unquoted decimal commas, or check data.separator and data.skip_lines.",
    )


class _Body:
    """The rows below the header. Those of another width are padded or cut, and kept in `ragged`."""

    def __init__(self, content: bytes, separator: str, width: int, line: int, source: str) -> None:
        self.separator, self.width, self.source = separator, width, source
        self.ragged: dict[int, list[str]] = {}
        if not separator.isascii():  # The parser takes one byte.
            content, separator = content.replace(separator.encode(), b"\x1f"), "\x1f"
        if b"\0" in content:
            line += content.count(b"\n", 0, content.index(b"\0"))
            raise InputError(f"{source}, line {line} holds a NUL byte. Is the file damaged?")

        def set_aside(row: Any) -> str:
            self.ragged[row.number - 1] = next(csv.reader([row.text], delimiter=separator)) or [""]
            return "skip"

        schema = pa.schema((str(place), pa.string()) for place in range(width))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content or b"\n"),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=2**22, column_names=schema.names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                pyarrow.csv.ConvertOptions(column_types=schema),
            )
        except pa.ArrowInvalid:
            raise InputError(f"{source} has a row over 4 MB. Is a quotation mark open?") from None
        self.columns = dict(enumerate(table.columns))
        count = len(table) + len(self.ragged)
        del table
        if self.ragged:
            regular = np.delete(np.arange(count), list(self.ragged))
            order = np.argsort(np.append(regular, list(self.ragged)), kind="stable")
            for place, column in self.columns.items():
                extra = ["".join(cells[place : place + 1]) for cells in self.ragged.values()]
                self.columns[place] = pa.chunked_array([*column.chunks, extra]).take(order)
        breaks: Any = np.zeros(count, np.int64)
        if content.count(b"\n") > count or content.count(b'"') % 2:
            breaks = sum(pc.count_substring(c, "\n").to_numpy() for c in self.columns.values())
        self.lines = line + np.arange(count) + np.cumsum(breaks) - breaks
        for row in np.flatnonzero(breaks).tolist():
            cells = self.row(row)
            inner = "".join(cells).split("\n")[1:-1]
            joined = width > 2 and separator != " " and inner
            if (row == count - 1 and content.count(b'"') % 2 and cells[-1].count("\n")) or (
                joined and all(text.count(separator) >= width - 1 for text in inner)
            ):
                raise InputError(f"{source}, line {self.lines[row]}: a quotation mark stays open.")

    def row(self, row: int) -> list[str]:
        cells = self.ragged.get(row) or [c[int(row)].as_py() for c in self.columns.values()]
        return [cell.strip() for cell in cells]

    def rows_like(self, patterns: Sequence[str]) -> list[int]:
        """The rows whose cells all match their column's regular expression."""
        rows = None
        for column, pattern in zip(self.columns.values(), patterns, strict=True):
            cells = column if rows is None else column.take(rows)
            found = np.flatnonzero(pc.match_substring_regex(cells, rf"^{_SPACE}{pattern}{_SPACE}$"))
            if len(rows := found if rows is None else rows[found]) == 0:
                break
        return [] if rows is None else rows.tolist()

    def keep_data(self, header: list[str], numbers_first: bool, said: Diagnostics) -> int:
        """Drops empty rows, remarks, repeated headers and a footer; returns the number of empty."""
        source, keep = self.source, np.ones(len(self.lines), bool)
        needed = max(p for p, name in enumerate(header or "x" * self.width) if name) + 1
        empty = set()
        for row in {*self.rows_like(["([#`].*)?", *[""] * (self.width - 1)]), *self.ragged}:
            if not any(cells := self.row(row)):
                empty.add(row)
                keep[row] = False
            elif layout.is_remark(cells, self.width) or (" " in self.separator and cells[0] == "#"):
                keep[row] = False
                said.note(f"{source}: skipped lines that start with {cells[0][0]}.")
        if not all(looks_numeric(name) for name in header if name):
            repeats = self.rows_like(
                [re.sub(r"[!-/:-@[-^`{-~]", r"\\\g<0>", name) for name in header]
            )
            keep[repeats] = False
            if repeats:
                said.note(f"{source}: skipped lines that repeat the header.")
        rows = np.flatnonzero(keep)
        while len(rows) > 1 and self._is_footer(rows, needed, numbers_first, empty):
            footer = quoted(self.separator.join(self.row(rows[-1])).strip(self.separator))
            said.warn(f"{source}: skipped line {self.lines[rows[-1]]}, {footer}, as a footer.")
            keep[rows[-1]], rows = False, rows[:-1]
        for row, cells in self.ragged.items():
            if keep[row] and (len(cells) < needed or "".join(cells[self.width :]).strip()):
                raise InputError(
                    f"{source}, line {self.lines[row]}: {counted(len(cells), 'cell')} where the "
                    f"table has {self.width}. Look for a missing or unquoted {self.separator!r}."
                )
        if len(rows) == 0:
            raise InputError(f"{source} has a header and no rows.")
        if not keep.all():
            self.lines = self.lines[keep]
            for place, column in self.columns.items():
                self.columns[place] = column.filter(keep)
        return len(empty)

    def _is_footer(
        self, rows: np.ndarray, needed: int, numbers_first: bool, empty: set[int]
    ) -> bool:
        """Whether the last of these rows cannot be data, or holds the sums of the others."""
        first, *others = cells = self.row(rows[-1])
        if numbers_first and _TOTAL.fullmatch(first):
            return True
        if self.width > 1 and not any(others) and not looks_numeric(first):
            parted = rows[-1] - 1 in empty and " " in first
            return len(cells) < needed or (self.width > 2 and (parted or ": " in first))
        labelled, sums = any(map(_TOTAL.fullmatch, cells)), 0
        for place, cell in enumerate(cells[: self.width]):
            if looks_numeric(cell):
                text = pc.utf8_trim_whitespace(self.columns[place].take(rows)).combine_chunks()
                is_sum = any(map(_ends_in_its_sum, parse_numbers(text).by_mark.values()))
                if not is_sum and not labelled:
                    return False
                sums += is_sum
        return sums >= 2 - labelled


def _ends_in_its_sum(values: np.ndarray) -> bool:
    terms = values[:-1][np.isfinite(values[:-1]) & (values[:-1] != 0)]
    return len(terms) > 2 and bool(abs(terms.sum() - values[-1]) <= 1e-3 * abs(values[-1]))
