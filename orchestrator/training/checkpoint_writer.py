"""Writes checkpoints in one thread and uploads them in another, while training goes on."""

import copy
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from analysis.io.memory import machine_memory
from analysis.io.run_folder import CHECKPOINTS_DIR
from orchestrator.errors import RunError
from orchestrator.storage.run_folder import RunFolder
from orchestrator.training.checkpoints import prune_checkpoints, save_checkpoint
from orchestrator.training.state import TrainState

# Of this machine's memory. A larger checkpoint is written member by member, as training waits.
_MOST_HELD = 1 / 8


class CheckpointWriter:
    """As a context manager, it ends once all is written, and raises what went wrong in that."""

    def __init__(self, folder: RunFolder, keep: int, warn: Callable[[str], None]) -> None:
        self._folder, self._keep, self._warn = folder, keep, warn
        self._writer, self._uploader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._writing: Future[None] = self._writer.submit(lambda: None)
        self._uploading: Future[None] | None = None
        self._newest: Path | None = None
        self._being_uploaded: list[Path] = []

    def save(self, state: TrainState, members: Iterator[bytes]) -> None:
        """Waits for the checkpoint before this one to be written, but never for an upload."""
        self._writing.result()
        held, room = [], _MOST_HELD * machine_memory()
        for packed in members:
            held.append(packed)
            if (room := room - len(packed)) < 0:
                self._write(state, itertools.chain(held, members))
                return
        # Epochs in the history no longer change.
        snapshot = copy.deepcopy(state, {id(state.history): list(state.history)})
        self._writing = self._writer.submit(self._write, snapshot, iter(held))

    def raise_if_failed(self) -> None:
        if self._writing.done():
            self._writing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()
        self._uploader.shutdown()
        self._writing.result()
        if self._newest is not None:
            prune_checkpoints(self._newest, self._keep)

    def _write(self, state: TrainState, members: Iterator[bytes]) -> None:
        self._newest = save_checkpoint(self._folder.path / CHECKPOINTS_DIR, state, members)
        if self._uploading is not None and not self._uploading.done():
            # Without these, the upload would leave the store with no whole checkpoint.
            prune_checkpoints(self._newest, self._keep, spared=self._being_uploaded)
            return
        self._being_uploaded = prune_checkpoints(self._newest, self._keep)
        if self._folder.is_staged:
            self._uploading = self._uploader.submit(self._upload)

    def _upload(self) -> None:
        try:
            self._folder.publish()
        except RunError as error:
            self._warn(f"{error} Trying again at the next checkpoint.")
