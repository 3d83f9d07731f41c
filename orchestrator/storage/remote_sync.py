"""Keeps a remote copy of a local folder up to date."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from analysis.io.errors import InputError
from analysis.io.run_folder import MANIFEST_FILE, MODEL_FILE, RUN_FILE
from orchestrator.errors import RunError

# A file that marks others as complete is uploaded after them.
_UPLOAD_ORDER = {MANIFEST_FILE: 1, MODEL_FILE: 2, RUN_FILE: 3}


class Store(Protocol):
    """Where the copy lies: a RemoteFolder, or a DriverFolder on another Ray node."""

    uri: str

    def files(self) -> list[str]: ...
    def download(self, names: Iterable[str], folder: Path) -> None: ...
    def upload(self, name: str, content: BinaryIO) -> None: ...
    def delete(self, names: list[str]) -> None: ...


class RemoteSync:
    """Fills `folder` from the store when made; `push` sends back what has changed since."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self._folder = store, folder
        self.is_behind = self._has_written = False
        self.refusal: str | None = None
        """The error of a store that would not delete, which leaves files over and loses none."""
        try:
            store.download(filter(_is_visible, store.files()), folder)
        except InputError as error:
            raise RunError(str(error)) from None
        self._synced = file_versions(folder)

    def push(self) -> None:
        """Uploads what changed, and only then deletes what is gone."""
        versions = file_versions(self._folder)
        changed = [name for name in versions if versions[name] != self._synced.get(name)]
        self.is_behind = True
        try:
            for name in sorted(changed, key=lambda name: _UPLOAD_ORDER.get(Path(name).name, 0)):
                # A trial may delete a checkpoint at any time.
                with suppress(FileNotFoundError), (self._folder / name).open("rb") as content:
                    self.store.upload(name, content)
                    self._synced[name], self._has_written = versions[name], True
        except InputError as error:
            if self._has_written:
                raise RunError(f"{error} The results so far are in {self._folder}.") from None
            self.is_behind = False  # The store was named wrongly, and nothing is lost yet.
            raise
        try:
            if gone := sorted(self._synced.keys() - versions.keys()):
                self.store.delete(gone)
        except InputError as error:
            self.refusal = str(error)
        self._synced = {name: self._synced[name] for name in self._synced.keys() & versions.keys()}
        self.is_behind = False


def file_versions(folder: Path) -> dict[str, tuple[int, int]]:
    """The modification time and size of each file that is not hidden, by its relative path."""
    versions = {}
    for file in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        if _is_visible(name := file.relative_to(folder).as_posix()):
            with suppress(FileNotFoundError):
                status = file.stat()
                versions[name] = status.st_mtime_ns, status.st_size
    return versions


def _is_visible(name: str) -> bool:
    return "/." not in f"/{name}"
