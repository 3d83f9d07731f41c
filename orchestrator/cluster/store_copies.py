"""Gives each node its own copy of the encoded data, once, through Ray's object store."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.io.atomic import atomic_write
from members.data.settings import default_cache_folder
from members.data.store import MANIFEST, Store, StoreWriter, use_copy
from members.data.store_folders import STORES_DIR, locked, replacing_folder
from orchestrator.errors import WorkerLostError

_PIECE_BYTES, _PIECES_AHEAD = 8 << 20, 4
_PIECE_SECONDS = 180.0


class _FileReader:
    def read(self, file: Path, start: int) -> np.ndarray:
        return np.fromfile(file, np.uint8, _PIECE_BYTES, offset=start)


class ShippedStores:
    """Stores on this node, which a process on any node can `fetch` as long as this exists."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores, self._node = stores, ray.get_runtime_context().get_node_id()
        here = NodeAffinitySchedulingStrategy(self._node, soft=False)
        options: Any = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 4}
        self._reader: Any = ray.remote(**options)(_FileReader).remote()
        # A folder that the user chose is meant for all nodes. Otherwise each has its own default.
        cache = stores[0].folder.parents[1]
        self._cache = None if cache == default_cache_folder().absolute() else cache

    def fetch(self, heartbeat: Callable[[], None]) -> None:
        """Copies those that this node's cache lacks. Its other processes wait for that copy."""
        if ray.get_runtime_context().get_node_id() == self._node:
            return
        cache = self._cache or default_cache_folder().absolute()
        for store in self._stores:
            folder = cache / STORES_DIR / store.folder.name
            with locked(folder, heartbeat):
                found = Store.open(folder)
                if found is None or found.manifest != store.manifest:
                    self._copy(store, folder, heartbeat)
            use_copy(store.folder, folder)

    def _copy(self, store: Store, folder: Path, heartbeat: Callable[[], None]) -> None:
        with replacing_folder(folder) as partial:
            StoreWriter(partial).require(sum(store.sizes().values()))
            for name, size in store.sizes().items():
                with (partial / name).open("wb") as file:
                    for piece in self._pieces(store.folder / name, size):
                        file.write(piece.data)
                        heartbeat()
            atomic_write(partial / MANIFEST, json.dumps(store.manifest).encode())

    def _pieces(self, file: Path, size: int) -> Iterator[np.ndarray]:
        asked: deque[Any] = deque()
        try:
            for start in range(0, size, _PIECE_BYTES):
                asked.append(self._reader.read.remote(file, start))
                if len(asked) == _PIECES_AHEAD:
                    yield ray.get(asked.popleft(), timeout=_PIECE_SECONDS)
            while asked:
                yield ray.get(asked.popleft(), timeout=_PIECE_SECONDS)
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise WorkerLostError(f"The encoded data did not arrive: {cause}") from None
