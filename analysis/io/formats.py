"""Reads a table from a file of any format: the one entry for train, predict and analyze."""

import io
import json
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from analysis.io.decoding import code_pages_for, decode, read_bytes
from analysis.io.delimited import ReadOptions, read_delimited
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.memory import require_memory
from analysis.io.table import Table, from_frame, from_records
from analysis.io.text import counted, listed, quoted

_REFUSED = {
    r"(\s*%.*\n)*+\s*@relation": "ARFF; scipy.io.arff reads it",
    r"\s*<(\?xml|!doctype|html)": "XML or HTML",
}


def arrow_format(path: Path) -> str | None:
    """The format, if the file is Parquet or Feather."""
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return "parquet"
    return "feather" if magic == b"ARROW1" or path.suffix.lower() == ".feather" else None


def read_table(path: Path, options: ReadOptions, said: Diagnostics) -> Table:
    """Reads delimited text, JSON records, an xlsx workbook, Parquet or Feather."""
    if arrow_format(path):
        return from_frame(read_arrow([path], path.name), path.name)
    raw = read_bytes(path)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _read_workbook(raw, path.name, options, said)
    pages = [options.code_page] if options.code_page else code_pages_for(options.expected)
    text, encoding = decode(raw, path.name, options.encoding, pages)
    del raw
    for pattern, kind in _REFUSED.items():
        if re.match(pattern, text, re.IGNORECASE):
            raise InputError(f"{path.name} is {kind}. Save the table as CSV or Parquet.")
    if encoding == "cp1252" != options.encoding and (word := re.search(r"[^\0-~]{3,20}|Ã.", text)):
        said.warn(
            f"{path.name} is not UTF-8, and as cp1252 it holds {quoted(word[0])}. If that is "
            "garbled, save it as UTF-8 or set data.encoding."
        )
    if re.match(r'\s*(\[\s*)?\{\s*"', text) or path.suffix.lower() in (".json", ".jsonl"):
        table, form = _read_json(text, path.name), "JSON"
    else:
        table = read_delimited(text, path.name, options, said)
        header = "with" if table.header_line else "without"
        form = f"separated by {table.separator!r}, {header} a header"
    size = f"{counted(len(table), 'row')} of {counted(len(table.columns), 'column')}"
    said.note(f"{path.name}: {size}, {form}, in {encoding}.")
    return replace(table, encoding=encoding)


def read_arrow(files: Sequence[Path], source: str, folder: Path | None = None) -> pa.Table:
    """Parquet or Feather files as one table. Folders such as year=2024 in `folder` are columns."""
    import pyarrow.dataset as ds

    kind = arrow_format(files[0]) or "parquet"
    try:
        options = {"partitioning": "hive", "partition_base_dir": str(folder)} if folder else {}
        dataset = ds.dataset(list(map(str, files)), format=kind, **options)
        schemas = [shard.physical_schema for shard in dataset.get_fragments()]
        if len({frozenset(schema.names) for schema in schemas}) > 1:
            raise InputError(f"The files of {source} differ in their columns.")
        schema = pa.unify_schemas([dataset.schema, *schemas], promote_options="permissive")
        size = dataset.count_rows() * len(schema) * 8
        if kind == "parquet":
            groups = (group for shard in dataset.get_fragments() for group in shard.row_groups)
            size = max(size, sum(group.total_byte_size for group in groups))
        require_memory(size, f"Reading {source}")
        names = [name for name in schema.names if not name.startswith("__index_level_")]
        table = dataset.replace_schema(schema).to_table(columns=names)
    except (pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{source} is not readable {kind.title()}: {cause}") from None
    if table.num_rows == 0:
        raise InputError(f"{source} has no rows.")
    # Parquet itself keeps only categories of text.
    for about in (schema.pandas_metadata or {}).get("columns", ()):
        if about["pandas_type"] == "categorical" and (name := about["field_name"]) in names:
            table = table.set_column(names.index(name), name, table[name].dictionary_encode())
    return table


def _read_json(text: str, source: str) -> Table:
    if not text.lstrip().startswith("["):  # Lines stay lines, so that an error names the right one.
        text = "[" + re.sub(r"(?<=\})(?=\s*[\r\n]\s*\{)", ",", text) + "]"
    try:
        table = from_records(source, json.loads(text))
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not JSON with one object per row: {error}.") from None
    if len(table) == 0:
        raise InputError(f"{source} is empty.")
    return table


def _read_workbook(raw: bytes, source: str, options: ReadOptions, said: Diagnostics) -> Table:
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
    return read_delimited(text, source, replace(options, separator=","), said)
