"""Reads CSV, TSV and the like, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.errors import InputError
from analysis.io.text import counted, quoted
from members.data.diagnostics import Diagnostics
from members.data.limits import require_columns
from members.data.settings import DataSettings
from members.data.tabular import layout
from members.data.tabular.decoding import read_text
from members.data.tabular.numbers import looks_numeric
from members.data.tabular.table import Table, column_names

_CELLS_PER_CHUNK = 500_000
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?", re.IGNORECASE)


def read_delimited(
    path: Path, settings: DataSettings, expected: Collection[str], diagnostics: Diagnostics
) -> Table:
    """Every cell as text. `expected` holds column names that help to find the header."""
    text = read_text(path, settings.encoding, expected, diagnostics)
    skipped = settings.skip_lines or 0
    text = "".join(text.split("\n", skipped)[skipped:]) if skipped else text
    separator = settings.separator
    if declared := re.match(r'"?sep=(.)"?\1*\n', text):  # Excel's own hint.
        separator, text, skipped = separator or declared[1], text[declared.end() :], skipped + 1
    csv.field_size_limit(2**31 - 1)
    text = _unwrapped(text)
    separator = separator or layout.find_separator(text, expected)
    if not (head := layout.sample(text, separator, skipped + 1)):
        raise InputError(f"{path.name} is empty.")
    require_columns(max(len(cells) for _, cells in head), path.name)
    found = layout.find_layout(head, settings.header, expected, settings.skip_lines is None)
    if found.first_line > head[0][0]:
        diagnostics.note(
            f"{path.name}: skipped the {counted(found.first_line - 1, 'line')} above the table, "
            f"from {quoted(' '.join(head[0][1]).strip())} on (data.skip_lines)."
        )
    start = found.first_line + (found.header is not None)
    if found.header is not None and (units := layout.find_units(head, start)):
        diagnostics.warn(
            f"{path.name}: skipped line {units[0]}, {quoted(separator.join(units[1]))}, which "
            "looks like units rather than data."
        )
        start = units[0] + 1
    rows = (r for r in layout.records(io.StringIO(text), separator, skipped + 1) if r[0] >= start)
    header = _full_header(found, head, path.name)
    width = found.width if header is None else len(header)
    lines, columns = _gather(
        _checked(rows, header, width, separator, path.name, diagnostics), width
    )
    if len(lines) == 0:
        raise InputError(f"{path.name} has a header and no rows.")

    # Separators at either end of every line leave columns with neither name nor content.
    kept = [p for p in range(width) if (header and header[p]) or not _is_empty(columns[p])]
    if header is None and kept:
        kept = list(range(kept[-1] + 1))
    names = column_names([header[p] if header else p for p in kept], path.name)
    diagnostics.note(
        f"{path.name}: {counted(len(lines), 'row')} of {counted(len(names), 'column')}, "
        f"separated by {separator!r}, {'with' if header else 'without'} a header."
    )
    return Table(
        path.name,
        {name: columns[place] for name, place in zip(names, kept, strict=True)},
        named=names != [str(place) for place in range(len(names))],
        lines=lines,
        separator=separator,
        empty_rows=_empty_rows(text, lines - skipped - 1, separator),
        empty_last_columns=0 if header else width - len(kept),
    )


def _unwrapped(text: str) -> str:
    """A spreadsheet that did not know the separator saves each row as one quoted cell."""
    if not re.match(r'"([^"\n]|"")*"\n', text[:100_000]) or not re.match(r".*[,;\t]", text):
        return text
    lines = text.split("\n")
    if not all(not line or re.fullmatch(r'"([^"]|"")*"', line) for line in lines):
        return text
    return "\n".join(line[1:-1].replace('""', '"') for line in lines)


def _empty_rows(text: str, lines: np.ndarray, separator: str) -> int:
    """Those below the first row of data, given the lines that the rows start on, from 0."""
    text = text.rstrip("\n")
    lines = np.append(lines, text.count("\n") + 1)
    after_gap = np.flatnonzero(np.diff(lines) > 1)
    if len(after_gap) == 0:
        return 0
    every = text.split("\n")
    # From the end of each gap, since a cell with line breaks may hold empty lines too.
    gaps = (reversed(every[lines[place] + 1 : lines[place + 1]]) for place in after_gap)
    empty = re.compile(rf'(""|[ \t{re.escape(separator)}])*').fullmatch
    return sum(len(list(itertools.takewhile(empty, gap))) for gap in gaps)


def _full_header(found: layout.Layout, head: list[layout.Record], source: str) -> list[str] | None:
    header = found.header
    if header is not None and header[0] == "#" and len(header) == found.width + 1:
        return header[1:]  # As numpy.savetxt writes it.
    if header is None or len(header) >= found.width:
        return header
    below = [cells for line, cells in head if line > found.first_line]
    if not any(any(cells[len(header) :]) for cells in below if len(cells) == found.width):
        return header
    first = [cells[0] for cells in below]
    row_names = first == [str(n + 1) for n in range(len(first))] or not any(
        map(looks_numeric, first)
    )
    if len(header) == found.width - 1 and row_names and len(set(first)) == len(first) > 1:
        return ["", *header]  # R writes no name above its row names.
    raise InputError(
        f"{source}, line {found.first_line}: the header has {counted(len(header), 'name')}, but "
        f"the rows have {found.width} cells. Check data.separator and data.skip_lines."
    )


def _checked(
    rows: Iterator[layout.Record],
    header: list[str] | None,
    width: int,
    separator: str,
    source: str,
    diagnostics: Diagnostics,
) -> Iterator[layout.Record]:
    """The rows of data at their full width, without remarks, repeated headers and a footer."""
    needed = max(p for p, name in enumerate(header) if name) + 1 if header else width
    held: list[layout.Record] = []  # A footer, unless more data follows.
    for line, cells in rows:
        first = cells[0].strip()
        if header and first.lstrip("\ufeff") == header[0] and _repeats(cells, header):
            diagnostics.note(f"{source}: skipped lines that repeat the header.")
            continue
        if "\n" in cells[-1] and cells[-1].count(separator) >= width - len(cells) > 0:
            raise InputError(f"{source}, line {line}: a quotation mark is never closed.")
        if "\n" in (whole := "".join(cells)) and _swallows_rows(whole, separator, width):
            raise InputError(f"{source}, line {line}: a stray quotation mark joins several rows.")
        lone = width > 1 and not any(cells[1:]) and not looks_numeric(first)
        if lone and layout.is_remark(cells):
            diagnostics.note(f"{source}: skipped lines that start with #.")
        elif (lone and (len(cells) < needed or width > 2)) or _TOTAL.fullmatch(first):
            held.append((line, cells))
        else:
            for number, row in (*held, (line, cells)):
                if len(row) < needed or "".join(row[width:]).strip():
                    raise InputError(
                        f"{source}, line {number}: {counted(len(row), 'cell')} where the table "
                        f"has {width}. Look for a missing or unquoted {separator!r}."
                    )
                yield number, row if len(row) == width else (row + [""] * width)[:width]
            held.clear()
    if held:
        diagnostics.warn(
            f"{source}: skipped a footer, {quoted(held[0][1][0])}, from line {held[0][0]} on."
        )


def _repeats(cells: list[str], header: list[str]) -> bool:
    same = [cell.strip() for cell in cells[1:]] == header[1:]
    return same and not all(map(looks_numeric, header))


def _swallows_rows(text: str, separator: str, width: int) -> bool:
    inner = text.split("\n")[1:-1]
    whole_rows = all(line.count(separator) >= width - 1 for line in inner)
    return bool(inner) and whole_rows and width > 2 and separator != " "


def _gather(rows: Iterator[layout.Record], width: int) -> tuple[np.ndarray, list[pa.Array]]:
    """Moves cells into Arrow chunk by chunk: as Python strings they take ten times the room."""
    lines: list[int] = []
    chunks: list[pa.Array] = []
    cells: list[str] = []
    for line, row in rows:
        lines.append(line)
        cells += row
        if len(cells) >= _CELLS_PER_CHUNK:
            chunks.append(pa.array(cells, pa.large_string()))
            cells = []
    flat = pa.concat_arrays([*chunks, pa.array(cells, pa.large_string())])
    columns = [flat.take(np.arange(place, len(flat), width)) for place in range(width)]
    return np.array(lines, dtype=np.int64), columns


def _is_empty(column: pa.Array) -> bool:
    return bool(pc.all(pc.equal(pc.utf8_trim_whitespace(column), "")).as_py())
