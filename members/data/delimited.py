"""Reads CSV, TSV and the like, as people and spreadsheets save them."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from members.data import layout
from members.data.findings import Findings, counted, quoted
from members.data.limits import machine_memory, require_memory
from members.data.numbers import looks_numeric
from members.data.settings import DataSettings
from members.data.table import Table, column_names
from members.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_MEMORY_PER_BYTE = 8
_CELLS_PER_CHUNK = 500_000
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?", re.IGNORECASE)


def read_delimited(
    path: Path, settings: DataSettings, expected: Collection[str], findings: Findings
) -> Table:
    """Every cell as text. `expected` holds column names that help to find the header."""
    text = _decode(path, settings.encoding, findings)
    skipped = settings.skip_lines or 0
    text = "".join(text.split("\n", skipped)[skipped:]) if skipped else text
    separator = settings.separator
    if declared := re.match(r'"?sep=(.)"?\1*\n', text):  # Excel's own hint.
        separator, text, skipped = separator or declared[1], text[declared.end() :], skipped + 1
    csv.field_size_limit(2**31 - 1)
    separator = separator or layout.find_separator(text, expected)
    if not (head := layout.sample(text, separator, skipped + 1)):
        raise InputError(f"{path.name} is empty.")
    found = layout.find_layout(head, settings.header, expected, settings.skip_lines is None)
    if found.first_line > head[0][0]:
        findings.note(
            f"{path.name}: skipped the {counted(found.first_line - 1, 'line')} above the table, "
            f"from {quoted(' '.join(head[0][1]).strip())} on (data.skip_lines)."
        )
    start = found.first_line + (found.header is not None)
    rows = (r for r in layout.records(io.StringIO(text), separator, skipped + 1) if r[0] >= start)
    header = _full_header(found, head, path.name)
    width = found.width if header is None else len(header)
    lines, columns = _gather(_checked(rows, header, width, separator, path.name, findings), width)
    if len(lines) == 0:
        raise InputError(f"{path.name} has a header and no rows.")

    # Separators at either end of every line leave columns with neither name nor content.
    kept = [p for p in range(width) if (header and header[p]) or not _is_empty(columns[p])]
    if header is None and kept:
        kept = list(range(kept[-1] + 1))
    names = column_names([header[p] if header else p for p in kept], path.name)
    findings.note(
        f"{path.name}: {counted(len(lines), 'row')} of {counted(len(names), 'column')}, "
        f"separated by {separator!r}, {'with' if header else 'without'} a header."
    )
    return Table(
        path.name,
        {name: columns[place] for name, place in zip(names, kept, strict=True)},
        named=names != [str(place) for place in range(len(names))],
        lines=lines,
        separator=separator,
    )


def _decode(path: Path, encoding: str | None, findings: Findings) -> str:
    require_memory(path.stat().st_size * _MEMORY_PER_BYTE, f"Reading {path.name}")
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            raw = b"".join(_blocks(file, machine_memory() // 2 // _MEMORY_PER_BYTE))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    require_memory(len(raw) * _MEMORY_PER_BYTE, f"Reading {path.name}")
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path.name} is a workbook or an archive. Save the table as CSV.")
    encoding = encoding or _evident_encoding(raw)
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeError as error:
        if encoding:
            raise InputError(
                f"{path.name} is not {encoding} ({error}); set data.encoding."
            ) from None
        text = raw.decode("cp1252", errors="replace")
        findings.note(f"{path.name} is not UTF-8, so it was read as cp1252 (data.encoding).")
    text = text.lstrip("\ufeff").rstrip("\x1a\0")
    if "\0" in text or re.match(r'\s*(\[\s*)?\{\s*"|\s*<(\?xml|!doctype|html)', text, re.I):
        raise InputError(f"{path.name} is not a CSV, TSV, Parquet or .npz file.")
    return re.sub("\r+\n|\r", "\n", text) if "\r" in text else text


def _blocks(file: Any, most: int) -> Iterator[bytes]:
    """Stops just past `most` bytes, as a small archive may unpack to any size."""
    while most >= 0 and (block := file.read(2**24)):
        most -= len(block)
        yield block


def _evident_encoding(raw: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if raw.startswith(mark):
            return encoding
    even, odd = raw[0:400:2], raw[1:400:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and 0 not in letters:
            return encoding
    return None


def _full_header(found: layout.Layout, head: list[layout.Record], source: str) -> list[str] | None:
    header = found.header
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
    findings: Findings,
) -> Iterator[layout.Record]:
    """The rows of data at their full width, without remarks, repeated headers and a footer."""
    needed = max(p for p, name in enumerate(header) if name) + 1 if header else width
    held: list[layout.Record] = []  # A footer, unless more data follows.
    for line, cells in rows:
        first = cells[0].strip()
        if header and first.lstrip("\ufeff") == header[0] and _repeats(cells, header):
            findings.note(f"{source}: skipped lines that repeat the header.")
            continue
        if "\n" in cells[-1] and cells[-1].count(separator) >= width - len(cells) > 0:
            raise InputError(f"{source}, line {line}: a quotation mark is never closed.")
        if "\n" in (whole := "".join(cells)) and _swallows_rows(whole, separator, width):
            raise InputError(f"{source}, line {line}: a stray quotation mark joins several rows.")
        lone = width > 1 and not any(cells[1:]) and not looks_numeric(first)
        if lone and layout.is_remark(cells):
            findings.note(f"{source}: skipped lines that start with #.")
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
        findings.warn(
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
