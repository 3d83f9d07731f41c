"""Opens a table in a file of any format: the one entry for train, predict and analyze."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from analysis.io.columnar import ColumnarSource, arrow_format
from analysis.io.decoding import Decoder, code_pages_for
from analysis.io.delimited import DelimitedSource, ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.file import File
from analysis.io.memory import require_memory
from analysis.io.source import Source, TableSource
from analysis.io.table import Table, from_records
from analysis.io.text import counted, listed, quoted

BLOCK_BYTES = 1 << 22
_REFUSED = {
    r"(\s*%.*\n)*+\s*@relation": "ARFF; scipy.io.arff reads it",
    r"\s*<(\?xml|!doctype|html)": "XML or HTML",
}
_MEMORY_PER_BYTE, _PACKING_RATIO = 6, 5
"""What loading text takes, by benchmarks/table_loading.py, and how well it usually packs."""


def open_table(file: File, options: ReadOptions, said: Diagnostics) -> Source:
    """Delimited text, Parquet or Feather; or JSON records or an xlsx workbook, which are held."""
    if arrow_format(file):
        return ColumnarSource([file], file.name)
    text = _FileText(file, options, said)
    source: Source
    if file.head(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        source = _open_workbook(_whole(file), file.name, options, said)
    elif _is_json(text):
        source = TableSource(_read_json(text, said))
    else:
        size = file.stat()[0] * (_PACKING_RATIO if file.is_packed else 1)
        source = DelimitedSource(text, size * _MEMORY_PER_BYTE, options, said)
    source.files = [file]
    return source


def read_table(path: Path, options: ReadOptions, said: Diagnostics) -> Table:
    return open_table(File(path), options, said).read()


class _FileText:
    def __init__(self, file: File, options: ReadOptions, said: Diagnostics) -> None:
        self.file, self.name, self._options, self._said = file, file.name, options, said
        self.encoding = options.encoding

    def __iter__(self) -> Iterator[str]:
        options = self._options
        pages = [options.code_page] if options.code_page else code_pages_for(options.expected)
        found = None if self.encoding == "ascii" else self.encoding
        decoder = Decoder(self.name, options.encoding or found, pages)
        doubtful = options.encoding is None
        for text in decoder.texts(self.file.blocks(BLOCK_BYTES)):
            self.encoding = decoder.encoding
            if doubtful and self.encoding == "cp1252":
                doubtful = not self._warn_if_garbled(text)
            yield text

    def _warn_if_garbled(self, text: str) -> bool:
        word = re.search(r"[^\0-~]{3,20}|Ã.", text)
        if word:
            self._said.warn(
                f"{self.name} is not UTF-8, and as cp1252 it holds {quoted(word[0])}. If that is "
                "garbled, save it as UTF-8 or set data.encoding."
            )
        return word is not None


@dataclass
class _SheetText:
    name: str
    text: str
    encoding: str | None = None

    def __iter__(self) -> Iterator[str]:
        yield self.text


def _whole(file: File) -> bytes:
    """The unpacked content. It is measured first, as a small archive may unpack to any size."""
    _require_room(file)
    return b"".join(file.blocks(BLOCK_BYTES))


def _require_room(file: File) -> None:
    size = 0
    for block in file.blocks(BLOCK_BYTES):
        size += len(block)
        require_memory(size * _MEMORY_PER_BYTE, f"Reading {file.name}")


def _is_json(text: _FileText) -> bool:
    """Refuses the formats that would be misread as delimited text."""
    head = next(iter(text), "")
    for pattern, kind in _REFUSED.items():
        if re.match(pattern, head, re.IGNORECASE):
            raise InputError(f"{text.name} is {kind}. Save the table as CSV or Parquet.")
    named_so = text.file.path.suffix.lower() in (".json", ".jsonl")
    return named_so or re.match(r'\s*(\[\s*)?\{\s*"', head) is not None


def _read_json(file: _FileText, said: Diagnostics) -> Table:
    _require_room(file.file)
    text, source = "".join(file), file.name
    if not text.lstrip().startswith("["):  # Lines stay lines, so that an error names the right one.
        text = "[" + re.sub(r"(?<=\})(?=\s*[\r\n]\s*\{)", ",", text) + "]"
    try:
        table = from_records(source, json.loads(text))
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not JSON with one object per row: {error}.") from None
    if len(table) == 0:
        raise InputError(f"{source} is empty.")
    size = f"{counted(len(table), 'row')} of {counted(len(table.columns), 'column')}"
    said.note(f"{source}: {size}, JSON, in {file.encoding}.")
    return replace(table, encoding=file.encoding)


def _open_workbook(raw: bytes, source: str, options: ReadOptions, said: Diagnostics) -> Source:
    """Reads a sheet by way of CSV, since it has the same titles and totals."""
    import pandas as pd

    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(raw)).infolist())
        require_memory(unpacked * 8, f"Reading {source}")
        as_written = {"header": None, "dtype": object, "na_filter": False}
        sheets = pd.read_excel(io.BytesIO(raw), None, engine="openpyxl", **as_written)
    except InputError:
        raise
    except Exception:  # openpyxl passes on whatever its ZIP and XML readers raise.
        raise InputError(
            f"{source} is an archive, or a workbook that is damaged or not xlsx. Save it as CSV."
        ) from None
    name = options.sheet or max(sheets, key=lambda name: sheets[name].size)
    if name not in sheets:
        raise InputError(f"data.sheet: {source} has no {quoted(name)}, but {listed(sheets)}.")
    if options.sheet is None and len(sheets) > 1:
        said.warn(f"{source}: read the largest sheet, {quoted(name)}, of {listed(sheets)}.")
    text = sheets[name].to_csv(header=False, index=False, lineterminator="\n")
    options = replace(options, separator=",")
    return DelimitedSource(_SheetText(source, text), len(text) * _MEMORY_PER_BYTE, options, said)
