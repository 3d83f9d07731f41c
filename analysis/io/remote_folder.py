"""Reads and writes the files at a URI such as s3://bucket/run, through PyArrow's file systems."""

import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from pyarrow import ArrowException, fs

from analysis.io.errors import InputError
from analysis.io.file import File
from analysis.io.redaction import redact

_BLOCK_BYTES = 8 << 20
# These also show a file only once it is whole.
_WITHOUT_FOLDERS = ("s3", "gcs")


class RemoteFolder:
    """Files are named by their path below the URI. Every failure is an InputError."""

    def __init__(self, uri: str) -> None:
        self.uri = redact(uri)
        with self._explained("open"):
            self._fs, root = fs.FileSystem.from_uri(uri)
        self._root = root.rstrip("/")
        self.name = posixpath.basename(self._root)
        self._renames = self._fs.type_name not in _WITHOUT_FOLDERS

    def files(self, *names: str) -> list[str]:
        """Lists the files that are, or lie below, one of `names`; by default all."""
        found: list[fs.FileInfo] = []
        with self._explained("read"):
            for info in self._fs.get_file_info([self._path(name) for name in names or [""]]):
                is_folder = info.type == fs.FileType.Directory
                below = fs.FileSelector(info.path, allow_not_found=True, recursive=True)
                found += self._fs.get_file_info(below) if is_folder else [info]
        return [info.path.removeprefix(self._root).lstrip("/") for info in found if info.is_file]

    def file(self, name: str) -> File:
        """To read where it lies."""
        return File(PurePosixPath(self._path(name)), self._fs)

    def download(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            file = (folder / name).resolve()
            if not file.is_relative_to(folder.resolve()):  # An object's key may hold "..".
                continue
            with self._explained("read"):
                file.parent.mkdir(parents=True, exist_ok=True)
                source = self._fs.open_input_stream(self._path(name), compression=None)
                with source, file.open("wb") as target:
                    shutil.copyfileobj(source, target, _BLOCK_BYTES)

    def upload(self, name: str, content: BinaryIO) -> None:
        """Leaves either the whole new file or the old one, unless the store forbids renaming."""
        path = self._path(name)
        parent, base = posixpath.split(path)
        with self._explained("write to"):
            if self._fs.type_name not in _WITHOUT_FOLDERS:
                self._fs.create_dir(parent)
            if self._renames:
                self._write(partial := f"{parent}/.{base}.part", content)
                try:
                    return self._fs.move(partial, path)
                except (ArrowException, OSError):
                    self._renames = False
                with suppress(ArrowException, OSError):
                    self._fs.delete_file(partial)
                content.seek(0)
            return self._write(path, content)

    def _write(self, path: str, content: BinaryIO) -> None:
        with self._fs.open_output_stream(path, compression=None) as target:
            shutil.copyfileobj(content, target, _BLOCK_BYTES)

    def delete(self, names: list[str]) -> None:
        """Deletes files, and the folders that this empties."""
        with self._explained("delete from"):
            for name in names:
                with suppress(FileNotFoundError):
                    self._fs.delete_file(self._path(name))
            for parent in set(map(posixpath.dirname, names)) - {""}:
                if not self.files(parent):
                    with suppress(FileNotFoundError):
                        self._fs.delete_dir(self._path(parent))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (ArrowException, OSError, UnicodeError) as error:
            cause = redact(str(error)).partition("\n")[0].rstrip(".")
            raise InputError(f"Cannot {action} {self.uri}: {cause}.") from None
