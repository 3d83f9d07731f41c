"""Opens a file or folder as a table, arrays or images, by what it holds."""

import json
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from analysis.io.errors import InputError
from analysis.io.text import counted, listed
from members.data.diagnostics import Diagnostics
from members.data.images.sources import SUFFIXES, ImageBytes, ImageFiles, Images
from members.data.limits import require_memory
from members.data.settings import DataSettings
from members.data.tabular.delimited import read_delimited
from members.data.tabular.table import Table, from_columns, from_frame

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


@dataclass
class LabelledImages:
    images: Images
    columns: Table
    """What else is known of each image."""
    classes: dict[str, list[str]]
    """For a column of class numbers, their names."""


class NamedArrays(dict[str, np.ndarray]):
    """The content of an .npz file."""


def split_name(word: str) -> str | None:
    return _SPLIT_NAMES.get(word.lower())


def open_path(
    path: Path, settings: DataSettings, expected: Collection[str], diagnostics: Diagnostics
) -> Any:
    """A Table, LabelledImages, an array, NamedArrays, or a dict of those by split."""
    try:
        if path.is_dir():
            return _open_folder(path, settings, expected, diagnostics)
        if path.suffix.lower() in SUFFIXES:
            return _labelled([path], path.parent)
        if not path.is_file():
            raise InputError(
                f"{path} {'is not an ordinary file' if path.exists() else 'does not exist'}."
            )
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            return _read_parquet([path], path.name)
        if magic == b"\x93NUMPY" or path.suffix.lower() in (".npz", ".npy"):
            return _read_numpy(path)
        return read_delimited(path, settings, expected, diagnostics)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _open_folder(
    folder: Path, settings: DataSettings, expected: Collection[str], diagnostics: Diagnostics
) -> Any:
    files = _visible_files(folder)
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    shards = [file for file in files if file.suffix.lower() == ".parquet"]
    # Shards may lie beside a figure or two, and images beside a table about them.
    if shards and (len(pictures) <= len(shards) or _holds_any_images(shards[0])):
        return {
            split: _read_parquet(chosen, f"{folder.name} ({split})")
            for split, chosen in _by_split(shards, folder, diagnostics).items()
        }
    if pictures:
        if others := [file.name for file in files if file.suffix.lower() not in SUFFIXES]:
            diagnostics.note(
                f"Skipped {counted(len(others), 'file')}, no images: {listed(others, 3)}."
            )
        tops = sorted({file.relative_to(folder).parts[0] for file in pictures})
        splits = {split_name(top): folder / top for top in tops if split_name(top)}
        if "train" not in splits:
            return _labelled(pictures, folder)
        if ignored := [top for top in tops if folder / top not in splits.values()]:
            diagnostics.warn(f"Skipped {listed(ignored, 3)} beside the split folders.")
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
    return {
        s: read_delimited(file, settings, expected, diagnostics) for s, (file,) in by_split.items()
    }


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
        words = re.split(r"[^a-zA-Z]+", str(file.relative_to(folder)))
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
    return LabelledImages(ImageFiles(files), columns, {})


def _read_parquet(files: list[Path], source: str) -> Table | LabelledImages:
    import pyarrow.parquet as pq

    shards, size = [], 0
    for file in files:
        try:
            with pq.ParquetFile(file) as reader:
                about = reader.metadata
                groups = map(about.row_group, range(about.num_row_groups))
                unpacked = sum(group.total_byte_size for group in groups)
                size += max(unpacked, about.num_rows * about.num_columns * 8)
                require_memory(size, f"Reading {source}")
                shards.append(reader.read())
        except (pa.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{file} is not readable Parquet: {cause}") from None
    if any(set(shard.column_names) != set(shards[0].column_names) for shard in shards):
        raise InputError(f"The Parquet files of {source} differ in their columns.")
    try:
        table = pa.concat_tables(shards, promote_options="permissive") if shards[1:] else shards[0]
    except pa.ArrowException as error:
        raise InputError(f"The Parquet files of {source} do not fit together: {error}") from None
    if table.num_rows == 0:
        raise InputError(f"{source} has no rows.")
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    image = next((column.name for column in table.schema if _holds_images(column)), None)
    if image is None:
        return from_frame(table, source)
    columns = from_frame(table.drop_columns([image]), source)
    return LabelledImages(ImageBytes(table[image], source), columns, _class_names(shards[0].schema))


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


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        names = {key: about["names"] for key, about in features.items() if "names" in about}
        return {key: found for key, found in names.items() if len(set(found)) == len(found)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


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
