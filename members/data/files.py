"""Opens a file or folder as a table, arrays or images, by what it holds."""

import os
import re
import tempfile
import zipfile
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from analysis.io.decoding import OPENERS
from analysis.io.delimited import ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.formats import arrow_format, read_arrow, read_table
from analysis.io.memory import require_memory
from analysis.io.remote_folder import RemoteFolder
from analysis.io.table import Table, from_columns, from_frame
from analysis.io.text import counted, listed
from members.data.images.folders import split_folders
from members.data.images.sources import SUFFIXES, ImageBytes, ImageFiles, Images
from members.data.split_names import split_name

_TABLE_SUFFIXES = tuple(
    f".{kind}{packing}" for kind in ("csv", "tsv", "jsonl", "xlsx") for packing in ("", *OPENERS)
)
_SPLIT_KEYS = "(?i:split|set|subset|dataset|partition|fold)"
_SHARD_SUFFIXES = (".parquet", ".pq", ".feather")
# Their logs say which of the Parquet files are current.
_VERSIONED = {
    "_delta_log": "a Delta",
    "metadata/*.metadata.json": "an Iceberg",
    ".hoodie": "a Hudi",
}
_DOWNLOADS: list[tempfile.TemporaryDirectory] = []
"""Image files may be read at any time, so their copies last until the process ends."""


@dataclass
class LabelledImages:
    images: Images
    columns: Table
    """What else is known of each image."""


class NamedArrays(dict[str, np.ndarray]):
    """The content of an .npz file."""


def open_path(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    """A Table, LabelledImages, an array, NamedArrays, or a dict of those by split."""
    found = _open(path, options, diagnostics)
    for each in found.values() if type(found) is dict else [found]:
        if isinstance(each, Table):
            each.folder = path if path.is_dir() else path.parent
    return found


def _open(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    try:
        if path.is_dir():
            return _open_folder(path, options, diagnostics)
        if path.suffix.lower() in SUFFIXES:
            return _labelled([path], path.parent)
        if not path.is_file():
            raise InputError(
                f"{path} {'is not an ordinary file' if path.exists() else 'does not exist'}."
            )
        with path.open("rb") as file:
            magic = file.read(6)
        if arrow_format(path):
            return _table_or_images(read_arrow([path], path.name), path.name)
        if magic == b"\x93NUMPY" or path.suffix.lower() in (".npz", ".npy"):
            return _read_numpy(path)
        return read_table(path, options, diagnostics)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def open_uri(uri: str, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    """Like open_path, for a temporary copy of a file or folder in an object store."""
    remote, scratch = RemoteFolder(uri), tempfile.TemporaryDirectory(prefix="ensemblage-data-")
    if not (names := remote.files()):
        raise InputError(f"There is nothing at {remote.uri}.")
    _DOWNLOADS.append(scratch)
    remote.download(names, Path(scratch.name, remote.name))
    found = open_path(Path(scratch.name, remote.name), options, diagnostics)
    if not any(Path(name or remote.name).suffix.lower() in SUFFIXES for name in names):
        _DOWNLOADS.remove(scratch)
        scratch.cleanup()
    return found


def _open_folder(folder: Path, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    for pattern, kind in _VERSIONED.items():
        if any(folder.glob(pattern)) or any(folder.glob(f"*/{pattern}")):
            raise InputError(
                f"{folder} is {kind} table, whose files also hold superseded rows. Read it with "
                "its own library, and pass the DataFrame or save it as Parquet."
            )
    files = _visible_files(folder)
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    shards = [file for file in files if file.suffix.lower() in _SHARD_SUFFIXES]
    # As for pyarrow.dataset, names such as _temporary are not part of the data.
    shards = [f for f in shards if not any(p[0] == "_" for p in f.relative_to(folder).parts)]
    # Shards may lie beside a figure or two, and images beside a table about them.
    if shards and (len(pictures) <= len(shards) or _holds_any_images(shards[0])):
        return {
            split: _read_shards(chosen, f"{folder.name} ({split})", folder)
            for split, chosen in _by_split(shards, folder, diagnostics).items()
        }
    if pictures:
        if others := [file.name for file in files if file.suffix.lower() not in SUFFIXES]:
            diagnostics.note(
                f"Skipped {counted(len(others), 'file')}, no images: {listed(others, 3)}."
            )
        splits = split_folders(pictures, folder, diagnostics)
        if not splits:
            return _labelled(pictures, folder)
        return {
            split: _labelled([file for file in pictures if file.is_relative_to(root)], root)
            for split, root in splits.items()
        }
    tables = [file for file in files if file.name.lower().endswith(_TABLE_SUFFIXES)]
    by_split = _by_split(tables, folder, diagnostics)
    if not tables or any(len(chosen) > 1 for chosen in by_split.values()):
        raise InputError(
            f"{folder} holds no images, Parquet files, or one table per split such as train.csv."
        )
    return {s: read_table(file, options, diagnostics) for s, (file,) in by_split.items()}


def _visible_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for root, folders, names in os.walk(folder, followlinks=True):
        here = Path(root).resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and not here.is_relative_to((here / name).resolve())  # A link back up would loop.
        ]
        files += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _by_split(files: list[Path], folder: Path, diagnostics: Diagnostics) -> dict[str, list[Path]]:
    """Sorts files by the split that their path names; if none does, all are for training."""
    found = defaultdict(list)
    for file in files:
        # A partition such as env=dev is a column, and names no split.
        path = re.sub(
            rf"(?<![^/])(?!{_SPLIT_KEYS}=)[^/=]+=[^/]*/", "", file.relative_to(folder).as_posix()
        )
        words = re.split(r"[^a-zA-Z]+", path)
        found[next(filter(None, map(split_name, words)), "")].append(file)
    unnamed = found.pop("", [])
    if found and unnamed:
        diagnostics.warn(f"Skipped {listed((f.name for f in unnamed), 3)}, which name no split.")
    return dict(found) or {"train": unnamed}


def _labelled(files: list[Path], root: Path) -> LabelledImages:
    names = [file.relative_to(root) for file in files]
    labels = [name.parts[0] if len(name.parts) > 1 else None for name in names]
    columns = from_columns(str(root), ["file", "label"], [[n.as_posix() for n in names], labels])
    columns.missing = []  # A folder called NA is a class like any other.
    return LabelledImages(ImageFiles(files), columns)


def _read_shards(files: list[Path], source: str, folder: Path) -> Table | LabelledImages:
    table = read_arrow(files, source, folder)
    keys = re.findall(rf"/({_SPLIT_KEYS})=([^/]*)", f"/{files[0].relative_to(folder).as_posix()}")
    return _table_or_images(table.drop_columns([k for k, v in keys if split_name(v)]), source)


def _table_or_images(table: pa.Table, source: str) -> Table | LabelledImages:
    image = next((column.name for column in table.schema if _holds_images(column)), None)
    if image is None:
        return from_frame(table, source)
    columns = from_frame(table.drop_columns([image]), source)
    return LabelledImages(ImageBytes(table[image], source), columns)


def _holds_any_images(file: Path) -> bool:
    import pyarrow.parquet as pq

    try:
        return any(map(_holds_images, pq.read_schema(file)))
    except pa.ArrowException:
        return False


def _holds_images(column: pa.Field) -> bool:
    if pa.types.is_struct(column.type):
        return bool(column.type.get_field_index("bytes") >= 0)
    binary = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return binary and column.name.lower() in ("image", "img")


def _read_numpy(path: Path) -> np.ndarray | NamedArrays:
    try:
        if not zipfile.is_zipfile(path):
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with np.load(path, allow_pickle=False) as archive:
            require_memory(sum(i.file_size for i in archive.zip.infolist()), f"Reading {path.name}")
            return NamedArrays({key: archive[key] for key in archive.files})
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, MemoryError):
        raise InputError(
            f"{path.name} is damaged, or holds pickled objects. Save plain arrays with numpy.savez."
        ) from None
