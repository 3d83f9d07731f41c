"""Opens a file or folder as a table, arrays or images, by what it holds."""

import os
import re
import zipfile
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from analysis.io.columnar import ColumnarSource
from analysis.io.delimited import ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.file import OPENERS, File
from analysis.io.formats import open_table
from analysis.io.memory import require_memory
from analysis.io.remote_folder import RemoteFolder
from analysis.io.source import Source
from analysis.io.table import Table, from_columns, from_frame
from analysis.io.temporary import TemporaryFolder
from analysis.io.text import counted, listed
from members.data.images.folders import split_folders
from members.data.images.sources import SUFFIXES, ImageBytes, ImageFiles, Images, holds_images
from members.data.split_names import split_name

_TABLE_SUFFIXES = tuple(
    f".{kind}{packing}" for kind in ("csv", "tsv", "jsonl", "xlsx") for packing in ("", *OPENERS)
)
_SPLIT_KEYS = "(?i:split|set|subset|dataset|partition|fold)"
_SHARD_SUFFIXES = (".parquet", ".pq", ".feather")
# Their logs say which of the Parquet files are current.
_VERSIONED = {
    r"_delta_log(/|$)": "a Delta",
    r"metadata/[^/]*\.metadata\.json$": "an Iceberg",
    r"\.hoodie(/|$)": "a Hudi",
}
_DOWNLOADS: list[TemporaryFolder] = []
"""Image files may be read at any time, so their copies last until the process ends."""


@dataclass
class LabelledImages:
    images: Images
    columns: Table
    """What else is known of each image."""

    def as_table(self) -> Table:
        """The columns, and then the images, for data.use_columns."""
        if not isinstance(self.images, ImageBytes):
            raise InputError(
                f"data.use_columns needs a table, and {self.columns.source} holds only images."
            )
        images = {self.images.column: self.images.cells()}
        return replace(self.columns, columns={**self.columns.columns, **images})


class NamedArrays(dict[str, np.ndarray]):
    """The content of an .npz file."""


def open_path(path: Path, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    """A Source, LabelledImages, an array, NamedArrays, or a dict of those by split."""
    found = _open(path, options, diagnostics)
    for each in found.values() if type(found) is dict else [found]:
        if isinstance(each, Source):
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
        if _is_numpy(File(path)):
            return _read_numpy(path)
        return _open_file(File(path), options, diagnostics)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def open_uri(uri: str, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    """Like open_path. Tables are read where they lie, and images and arrays from a copy."""
    remote = RemoteFolder(uri)
    names = remote.files()
    if not names:
        raise InputError(f"There is nothing at {remote.uri}.")
    root = remote.file("")
    has_images = any(_is_picture(PurePath(name or remote.name)) for name in names)
    if names == [""] and not has_images and not _is_numpy(root):
        return _open_file(root, options, diagnostics)
    if names != [""] and not has_images:
        _refuse_versioned(remote.uri, names)
        visible = [name for name in sorted(names) if not re.search(r"(^|/)(\.|__MACOSX)", name)]
        files = [remote.file(name) for name in visible]
        return _open_tables(files, root.path, remote.uri, options, diagnostics)
    scratch = TemporaryFolder()
    _DOWNLOADS.append(scratch)
    remote.download(names, scratch.path / remote.name)
    return open_path(scratch.path / remote.name, options, diagnostics)


def _open_file(file: File, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    return _table_or_images(open_table(file, options, diagnostics), options)


def _open_folder(folder: Path, options: ReadOptions, diagnostics: Diagnostics) -> Any:
    logs = ("_delta_log", ".hoodie", "metadata/*.json")
    found = [path for log in logs for above in ("", "*/") for path in folder.glob(above + log)]
    _refuse_versioned(str(folder), [path.relative_to(folder).as_posix() for path in found])
    paths = _visible_files(folder)
    pictures = list(filter(_is_picture, paths))
    files = [File(path) for path in paths]
    shards = _shards(files, folder, options)
    # Shards may lie beside a figure or two, and images beside a table about them.
    if not pictures or (shards and (len(pictures) <= len(shards) or _holds_any_images(shards[0]))):
        return _open_tables(files, folder, str(folder), options, diagnostics)
    if others := [path.name for path in paths if not _is_picture(path)]:
        diagnostics.note(f"Skipped {counted(len(others), 'file')}, no images: {listed(others, 3)}.")
    splits = split_folders(pictures, folder, diagnostics)
    if not splits:
        return _labelled(pictures, folder)
    return {
        split: _labelled([file for file in pictures if file.is_relative_to(root)], root)
        for split, root in splits.items()
    }


def _open_tables(
    files: list[File], folder: PurePath, place: str, options: ReadOptions, said: Diagnostics
) -> dict[str, Any]:
    """A folder's shards, or else its one text table per split."""
    if shards := _shards(files, folder, options):
        return {
            split: _open_shards(chosen, f"{folder.name} ({split})", folder, options)
            for split, chosen in _by_split(shards, folder, options, said).items()
        }
    tables = [file for file in files if file.name.lower().endswith(_TABLE_SUFFIXES)]
    by_split = _by_split(tables, folder, options, said)
    if not tables or any(len(chosen) > 1 for chosen in by_split.values()):
        raise InputError(
            f"{place} holds no images, Parquet files, or one table per split such as train.csv."
        )
    return {split: open_table(file, options, said) for split, (file,) in by_split.items()}


def _refuse_versioned(place: str, names: list[str]) -> None:
    for pattern, kind in _VERSIONED.items():
        if any(re.match(f"([^/]+/)?{pattern}", name) for name in names):
            raise InputError(
                f"{place} is {kind} table, whose files also hold superseded rows. Read it with "
                "its own library, and pass the DataFrame or save it as Parquet."
            )


def _is_picture(path: PurePath) -> bool:
    return path.suffix.lower() in SUFFIXES


def _is_numpy(file: File) -> bool:
    with file.open() as content:
        return content.read(6) == b"\x93NUMPY" or file.path.suffix.lower() in (".npz", ".npy")


def _shards(files: list[File], folder: PurePath, options: ReadOptions) -> list[File]:
    if options.format == 1:
        return [file for file in files if file.path.suffix.lower() == ".parquet"]
    shards = [file for file in files if file.path.suffix.lower() in _SHARD_SUFFIXES]
    # As for pyarrow.dataset, names such as _temporary are not part of the data.
    return [f for f in shards if not any(p[0] == "_" for p in f.path.relative_to(folder).parts)]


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


def _by_split(
    files: list[File], folder: PurePath, options: ReadOptions, diagnostics: Diagnostics
) -> dict[str, list[File]]:
    """Sorts files by the split that their path names; if none does, all are for training."""
    found = defaultdict(list)
    for file in files:
        path = file.path.relative_to(folder).as_posix()
        if options.format != 1:  # A partition such as env=dev is a column, and names no split.
            path = re.sub(rf"(?<![^/])(?!{_SPLIT_KEYS}=)[^/=]+=[^/]*/", "", path)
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


def _open_shards(
    files: list[File], name: str, folder: PurePath, options: ReadOptions
) -> Source | LabelledImages:
    path = files[0].path.relative_to(folder).as_posix()
    keys = re.findall(rf"/({_SPLIT_KEYS})=([^/]*)", f"/{path}")
    of_splits = [key for key, value in keys if split_name(value)]
    partitioned = None if options.format == 1 else folder
    return _table_or_images(ColumnarSource(files, name, partitioned, of_splits), options)


def _table_or_images(source: Source, options: ReadOptions) -> Source | LabelledImages:
    if not isinstance(source, ColumnarSource):
        return source
    image = next((column.name for column in source.schema if holds_images(column)), None)
    if image is None:
        return source
    if options.cache is not None and source.nbytes > options.cache[1]:
        name = source.names[source.schema.get_field_index(image)]
        others = source.read([other for other in source.names if other != name])
        return LabelledImages(ImageBytes.stored(source, name, options.cache[0]), others)
    table = source.read_arrow()
    columns = from_frame(table.drop_columns([image]), source.name)
    return LabelledImages(ImageBytes.of(table, image, source.name), columns)


def _holds_any_images(file: File) -> bool:
    try:
        return any(map(holds_images, ColumnarSource([file], file.name).schema))
    except InputError:
        return False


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
