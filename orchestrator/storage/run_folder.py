"""The folder of a run: on this machine, or staged here and synced to an object store."""

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from analysis.io.atomic import atomic_write, finish_replacing, remove_partials
from analysis.io.redaction import redact
from analysis.io.run_folder import (
    CONFIG_FILE,
    FORMAT,
    HISTORY_FILE,
    RUN_FILE,
    read_history,
    read_record,
)
from analysis.io.temporary import TemporaryFolder
from analysis.io.uris import is_uri
from orchestrator.config.files import dump_config
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError, RunError
from orchestrator.machine import in_temporary_copy, persistent_path, version_of
from orchestrator.storage.remote_sync import RemoteSync


class RunFolder:
    """Writes the record of a run or sweep. With a `sync`, `path` is only a staging folder."""

    def __init__(self, path: Path, sync: RemoteSync | None = None) -> None:
        self.path, self._sync, self.is_staged = path, sync, sync is not None
        self.location = str(path) if sync is None else sync.store.uri

    def record(self) -> dict[str, Any]:
        """Reads run.json, or gives {} if no run has started here."""
        record = read_record(self.path)
        if record and not isinstance(record.get("format"), int):
            raise ConfigError(f"{self.path / RUN_FILE} is damaged.")
        return record

    def update(self, **fields: Any) -> None:
        """Sets keys of run.json."""
        if fields.get("error"):
            fields["error"] = redact(fields["error"])
        record = {"format": FORMAT} | self.record() | fields
        atomic_write(self.path / RUN_FILE, json.dumps(record, indent=1).encode())

    def start(self, config: Config, fingerprint: str, name: str = "", **fields: Any) -> None:
        """Stores the config and marks the run as running. A resumed run keeps its id and name."""
        record = self.record()
        name = name or self.location.partition("?")[0].rstrip("/").rpartition("/")[2]
        atomic_write(self.path / CONFIG_FILE, dump_config(config).encode())
        self.update(
            id=record.get("id", uuid.uuid4().hex),
            name=record.get("name", name),
            status="running",
            error=None,
            fingerprint=fingerprint,
            versions={package: version_of(package) for package in ("ensemblage", "torch")},
            **fields,
        )
        self.publish()

    @contextmanager
    def recording_end(self) -> Iterator[None]:
        """Marks the run as failed or interrupted if the block raises, and publishes either way."""
        try:
            yield
        except BaseException as error:
            failed = isinstance(error, Exception)
            with suppress(OSError, RunError):
                self.update(
                    status="failed" if failed else "interrupted",
                    error=f"{type(error).__name__}: {error}" if failed else None,
                )
                self.publish()
            raise
        self.publish()

    def history(self, skip: int = 0) -> list[dict[str, Any]]:
        return read_history(self.path, skip=skip)

    def set_history(self, epochs: list[dict[str, Any]]) -> None:
        atomic_write(self.path / HISTORY_FILE, "".join(map(_line, epochs)).encode())

    def add_to_history(self, epoch: dict[str, Any]) -> None:
        with (self.path / HISTORY_FILE).open("a") as stream:
            stream.write(_line(epoch))

    def undeleted(self) -> str | None:
        """Why the remote copy still has files that this folder no longer has, if it does."""
        return None if self._sync is None else self._sync.refusal

    def publish(self) -> None:
        """Brings the remote copy up to date, if there is one."""
        if self._sync is not None:
            self._sync.push()


def check_destination(out: str | Path, resume: bool) -> None:
    """Refuses a local folder that holds anything but a run to resume."""
    if is_uri(out):
        return
    path = persistent_path(out)
    if in_temporary_copy(path):
        raise ConfigError(f"--out {out} would be deleted with the job. Name a shared path or URI.")
    if path.is_file():
        raise ConfigError(f"--out {out} is a file. Name a folder.")
    _check_contents(out, [entry.name for entry in path.glob("*")], resume)


def open_folder(
    out: str | Path | None, resume: bool, name: str = "run", existing: bool = False
) -> AbstractContextManager[RunFolder]:
    """Opens a folder or URI for this process to write, by default runs/NAME-TIME.

    With `existing`, it must hold a run.
    """
    if is_uri(out):
        return _staged(str(out), resume, existing)
    return _locked(_new_folder(name) if out is None else out, resume, existing)


@contextmanager
def _staged(uri: str, resume: bool, existing: bool) -> Iterator[RunFolder]:
    from analysis.io.remote_folder import RemoteFolder

    remote, sync = RemoteFolder(uri), None
    if existing and not remote.files(RUN_FILE):
        raise ConfigError(f"{remote.uri} holds no run.")
    _check_contents(remote.uri, remote.files(), resume)
    staging = TemporaryFolder()
    try:
        sync = RemoteSync(remote, staging.path)
        yield RunFolder(staging.path, sync)
    finally:
        # Results that never reached the store must not vanish with the staging folder.
        if sync and sync.is_behind:
            staging.keep()
        else:
            staging.remove()


@contextmanager
def _locked(out: str | Path, resume: bool, existing: bool) -> Iterator[RunFolder]:
    path = persistent_path(out)
    if existing and not (path / RUN_FILE).is_file():
        raise ConfigError(f"{out} holds no run.")
    check_destination(out, resume)
    lock = FileLock(path / ".lock", timeout=0, thread_local=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ConfigError(f"Another process is working in {out}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write to {out}: {error.strerror}.") from None
    try:
        if (path / CONFIG_FILE).is_file():  # Any other folder's files are not ours to delete.
            finish_replacing(path)
            remove_partials(path)
        yield RunFolder(path)
    finally:
        # Input that was refused leaves no folder behind.
        if [entry.name for entry in path.glob("*")] == [".lock"]:
            with suppress(OSError):
                (path / ".lock").unlink()
                path.rmdir()
        lock.release()


def _new_folder(stem: str) -> str:
    """Creates a folder under runs/, and returns its relative path."""
    name = base = f"runs/{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in range(2, 10_000):
        try:
            persistent_path(name).mkdir(parents=True)
            break
        except FileExistsError:
            name = f"{base}-{number}"
        except OSError as error:
            raise ConfigError(f"Cannot write to {name}: {error.strerror}. Pass --out.") from None
    return name


def _check_contents(out: str | Path, names: list[str], resume: bool) -> None:
    if CONFIG_FILE in names and not resume:
        raise ConfigError(f"{out} already holds a run. Pass --resume, or choose another --out.")
    if CONFIG_FILE not in names and any(not name.startswith(".") for name in names):
        raise ConfigError(f"{out} is not empty. Choose another --out.")


def _line(epoch: dict[str, Any]) -> str:
    return json.dumps(epoch) + "\n"
