"""Keeps a copy of a local folder at a URI, through PyArrow's file systems."""

import os
import posixpath
from contextlib import suppress
from pathlib import Path

from pyarrow import ArrowException, fs

from analysis.io.redaction import redact
from orchestrator.errors import ConfigError, RunError
from orchestrator.storage.run_folder import in_copying_order


class RemoteSync:
    def __init__(self, uri: str) -> None:
        self.uri = redact(uri)
        self.is_behind = self._has_written = False
        self._pushed: dict[str, tuple[int, int] | None] = {}
        try:
            self._store, root = fs.FileSystem.from_uri(uri)
            self._root = root.rstrip("/")
            found = self._store.get_file_info(fs.FileSelector(self._root, True, recursive=True))
        except (ArrowException, OSError) as error:
            raise ConfigError(f"Cannot open {self.uri}: {_first_line(error)}") from None
        self._found = [posixpath.relpath(info.path, self._root) for info in found if info.is_file]

    def names(self) -> list[str]:
        """The files that were there at the start."""
        return self._found

    def pull(self, folder: Path) -> None:
        for name in self._found:
            file = folder / name
            if not file.resolve().is_relative_to(folder.resolve()):
                continue
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                _copy(self._store, f"{self._root}/{name}", fs.LocalFileSystem(), str(file))
            except (ArrowException, OSError) as error:
                raise RunError(f"Cannot read {name} at {self.uri}: {_first_line(error)}") from None
            self._pushed[name] = _stamp(file)

    def push(self, folder: Path) -> None:
        """Uploads what changed, and only then deletes what is gone."""
        names = [Path(at, n).relative_to(folder) for at, _, files in os.walk(folder) for n in files]
        visible = [n.as_posix() for n in names if not any(p.startswith(".") for p in n.parts)]
        self.is_behind = True
        try:
            for name in in_copying_order(visible):
                try:
                    self._upload(folder, name)
                except FileNotFoundError:
                    if (folder / name).exists():  # Otherwise a trial has just deleted it.
                        raise
            self._delete(sorted(set(self._pushed) - set(visible)))
        except (ArrowException, OSError) as error:
            problem = f"Cannot write to {self.uri}: {_first_line(error)}"
            # A store that never took a file was named wrongly, and nothing is lost yet.
            self.is_behind = self._has_written
            if not self._has_written:
                raise ConfigError(problem) from None
            raise RunError(f"{problem} The results so far are in {folder}.") from None
        self.is_behind = False

    def _upload(self, folder: Path, name: str) -> None:
        stamp, target = _stamp(folder / name), f"{self._root}/{name}"
        if stamp is None or self._pushed.get(name) == stamp:
            return
        if self._store.type_name in ("s3", "gcs"):
            _copy(fs.LocalFileSystem(), str(folder / name), self._store, target)
        else:  # Only an object store shows a file all at once.
            parent, base = posixpath.split(target)
            self._store.create_dir(parent)
            _copy(fs.LocalFileSystem(), str(folder / name), self._store, f"{parent}/.{base}.part")
            self._store.move(f"{parent}/.{base}.part", target)
        self._pushed[name], self._has_written = stamp, True

    def _delete(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._store.delete_file(f"{self._root}/{name}")
            del self._pushed[name]
        # Arrow leaves a marker for each folder that it empties.
        for parent in {posixpath.dirname(name) for name in names} - {""}:
            if not any(name.startswith(f"{parent}/") for name in self._pushed):
                with suppress(FileNotFoundError):
                    self._store.delete_dir(f"{self._root}/{parent}")


def _copy(source: fs.FileSystem, source_path: str, target: fs.FileSystem, target_path: str) -> None:
    with (
        source.open_input_stream(source_path, compression=None) as reading,
        target.open_output_stream(target_path, compression=None) as writing,
    ):
        while block := reading.read(8 << 20):
            writing.write(block)


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size


def _first_line(error: Exception) -> str:
    return redact(str(error)).partition("\n")[0].rstrip(".") + "."
