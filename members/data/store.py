"""Arrays on disk: written once into the cache, and then mapped into the memory of any process."""

import hashlib
import json
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import numpy as np

from analysis.io.atomic import atomic_write
from analysis.io.errors import InputError
from analysis.io.memory import machine_memory
from analysis.io.progress import progress
from members.data.settings import DataSettings
from members.data.store_folders import STORES_DIR, locked, replacing_folder

MANIFEST = "store.json"
_READ_BYTES = 1 << 22
_pickled: ContextVar[dict[Path, "Store"] | None] = ContextVar("pickled_stores", default=None)
_copies: dict[Path, Path] = {}
"""For the folder of a store on another node, this node's copy."""


class MappedArray(np.ndarray):
    """Read-only rows of a store's array. They pickle as their address, never as their content."""

    address: tuple[Path, str, int, int | None] | None = None
    """None in whatever is derived from them."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.address is None:
            return np.asarray(self).__reduce_ex__(protocol)
        folder, stores = self.address[0], _pickled.get()
        if stores is not None and folder not in stores:
            stores[folder] = Store.existing(folder)
        return _mapped_again, self.address

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def rows(self, start: int, stop: int) -> "MappedArray":
        """A slice that also pickles as its address."""
        assert self.address is not None
        folder, name, first, _ = self.address
        part = np.asarray(self)[start:stop].view(MappedArray)
        part.address = folder, name, first + start, first + stop
        return part


class Store:
    """A finished folder of arrays. `about` is the JSON that its maker left with them."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        self.about: dict[str, Any] = manifest["about"]

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """None unless every file is there at its full size."""
        try:
            store = cls(folder, json.loads((folder / MANIFEST).read_bytes()))
            sizes = store.sizes().items()
            is_whole = all((folder / name).stat().st_size == size for name, size in sizes)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return store if is_whole else None

    @classmethod
    def existing(cls, folder: Path) -> Self:
        store = cls.open(folder)
        if store is None:
            raise InputError(f"The encoded data in {folder} was removed. Resume to encode it anew.")
        return store

    def __contains__(self, name: str) -> bool:
        return name in self.manifest["arrays"]

    def __getitem__(self, name: str) -> MappedArray:
        entry = self.manifest["arrays"][name]
        array = _map(self.folder / name, entry["shape"], entry["dtype"], "r").view(MappedArray)
        array.address = self.folder, name, 0, None
        return array

    def sizes(self) -> dict[str, int]:
        """Bytes by file."""
        arrays = self.manifest["arrays"].items()
        return {name: _bytes(entry["shape"], entry["dtype"]) for name, entry in arrays}

    def is_intact(self) -> bool:
        """Reads every file, and compares it with its checksum."""
        return _checksums(self.folder, self.sizes()) == self.manifest["checksums"]


class StoreWriter:
    """Fills the folder that will become a store."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.arrays: dict[str, dict[str, Any]] = {}

    def free(self) -> int:
        return shutil.disk_usage(self.folder).free

    def require(self, size: int) -> None:
        """Refuses now what would fill the disk later."""
        free = self.free()
        if size > free:
            raise InputError(
                f"The encoded data needs {size_text(size)} in {self.folder.parent}, which has "
                f"{size_text(free)} free. Set data.cache to a larger disk, or free some space "
                "with `ensemblage cache --clear`."
            )

    def create(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """A writable array of zeros."""
        self.arrays[name] = {"shape": list(map(int, shape)), "dtype": np.dtype(dtype).str}
        size = _bytes(shape, dtype)
        with (self.folder / name).open("wb") as file:
            file.truncate(size)
            # A write to a mapped page for which the disk has no room would kill the process.
            if size and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
        return _map(self.folder / name, shape, dtype, "r+")

    def append(self, name: str, rows: np.ndarray) -> None:
        """Adds to an array whose length is not known beforehand."""
        empty = {"shape": [0, *rows.shape[1:]], "dtype": rows.dtype.str}
        entry = self.arrays.setdefault(name, empty)
        with (self.folder / name).open("ab") as file:
            file.write(np.ascontiguousarray(rows, entry["dtype"]).data)
        entry["shape"][0] += len(rows)

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self.arrays[name]
        return _map(self.folder / name, entry["shape"], entry["dtype"], "r+")

    def delete(self, name: str) -> None:
        del self.arrays[name]
        (self.folder / name).unlink()


def cached_store(
    cache: Path, identity: Any, source: str, fill: Callable[[StoreWriter], dict[str, Any]]
) -> tuple[Store, bool]:
    """The store for `identity`, which is JSON, and whether it was already there.

    Otherwise `fill` writes its arrays, and returns its `about`. `source` names it in listings.
    """
    key = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
    folder = cache.absolute() / STORES_DIR / key[:32]
    with locked(folder):
        store = Store.open(folder)
        if store is not None and store.is_intact():
            return store, True
        with replacing_folder(folder) as partial:
            writer = StoreWriter(partial)
            manifest = {"source": source, "about": fill(writer), "arrays": writer.arrays}
            manifest["checksums"] = _checksums(partial, Store(partial, manifest).sizes())
            atomic_write(partial / MANIFEST, json.dumps(manifest).encode())
        return Store.existing(folder), False


@contextmanager
def pickled_stores() -> Iterator[dict[Path, Store]]:
    """Collects the stores whose arrays are pickled within the block."""
    stores: dict[Path, Store] = {}
    token = _pickled.set(stores)
    try:
        yield stores
    finally:
        _pickled.reset(token)


def use_copy(original: Path, copy: Path) -> None:
    """Makes arrays that were pickled on another node open this node's copy."""
    _copies[original] = copy


def memory_for(settings: DataSettings) -> float:
    """The bytes beyond which data goes to a store. Loading holds several times as many."""
    return machine_memory() / 8 if settings.memory_gb is None else settings.memory_gb * 1e9


def size_text(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _mapped_again(folder: Path, name: str, start: int, stop: int | None) -> MappedArray:
    array = Store.existing(_copies.get(folder, folder))[name]
    return array if stop is None else array.rows(start, stop)


def _bytes(shape: Any, dtype: Any) -> int:
    return int(math.prod(shape)) * np.dtype(dtype).itemsize


def _map(file: Path, shape: Any, dtype: Any, mode: Any) -> np.ndarray:
    if not math.prod(shape):  # An empty file cannot be mapped.
        return np.zeros(shape, dtype)
    return np.asarray(np.memmap(file, dtype, mode, shape=tuple(shape)))


def _checksums(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    found = dict.fromkeys(sizes, 0)
    with progress("Checking the encoded data", sum(sizes.values()), "bytes") as advance:
        for name in sizes:
            with (folder / name).open("rb") as file:
                while piece := file.read(_READ_BYTES):
                    found[name] = zlib.crc32(piece, found[name])
                    advance(len(piece))
    return found
