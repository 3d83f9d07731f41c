"""The folder of a run: on this machine, or staged here and mirrored to an object store."""

import json
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from analysis.io.atomic import atomic_write
from analysis.io.redaction import redact
from analysis.io.run_folder import (
    CONFIG_FILE,
    FORMAT,
    HISTORY_FILE,
    MANIFEST_FILE,
    MODEL_FILE,
    RUN_FILE,
    read_history,
    read_record,
)
from analysis.io.uris import is_uri
from orchestrator.config.files import dump_config
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError, RunError
from orchestrator.machine import in_temporary_copy, lasting, version_of

if TYPE_CHECKING:
    from orchestrator.storage.remote_sync import RemoteSync


def _fresh_name(stem: str) -> str:
    """A path under runs/ that holds nothing yet."""
    name = base = f"runs/{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in range(2, 10_000):
        try:
            lasting(name).mkdir(parents=True)
        except FileExistsError:
            name = f"{base}-{number}"
        except OSError as error:
            raise ConfigError(f"Cannot write to {name}: {error.strerror}. Pass --out.") from None
        else:
            break
    return name


def in_copying_order(names: Iterable[str]) -> list[str]:
    """Files that vouch for others arrive after them."""
    late = {MANIFEST_FILE: 1, MODEL_FILE: 2, RUN_FILE: 3}
    return sorted(names, key=lambda name: late.get(name.rpartition("/")[2], 0))


class RunFolder:
    def __init__(self, path: Path, mirror: "RemoteSync | None" = None) -> None:
        self.path, self._mirror = path, mirror
        self.location = str(path) if mirror is None else mirror.uri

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

    def start(self, config: Config, fingerprint: str, **fields: Any) -> None:
        """Stores the config and marks the run as running. A resumed run keeps its id and name."""
        record = self.record()
        name = self.location.partition("?")[0].rstrip("/").rpartition("/")[2]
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

    def publish(self) -> None:
        if self._mirror is not None:
            self._mirror.push(self.path)


def check_destination(out: str | Path, resume: bool) -> None:
    """Refuses a local folder that holds anything but a run to resume."""
    if is_uri(out):
        return
    path = lasting(out)
    if in_temporary_copy(path):
        raise ConfigError(f"--out {out} would be deleted with the job. Name a shared path or URI.")
    if resume and (path / CONFIG_FILE).exists():
        return
    if path.is_file():
        raise ConfigError(f"--out {out} is a file. Name a folder.")
    _refuse_names(out, [entry.name for entry in path.glob("*")])


@contextmanager
def open_folder(
    out: str | Path | None, resume: bool, name: str = "run", existing: bool = False
) -> Iterator[RunFolder]:
    """Claims the folder for this process, or a new one called `name` and the time.

    A mirrored one is staged in a temporary folder.
    """
    out = _fresh_name(name) if out is None else out
    if not is_uri(out):
        if existing and not (lasting(out) / RUN_FILE).is_file():
            raise ConfigError(f"{out} holds no run.")
        with _claim(out, resume) as path:
            yield RunFolder(path)
        return
    from orchestrator.storage.remote_sync import RemoteSync

    mirror = RemoteSync(str(out))
    if existing and RUN_FILE not in mirror.names():
        raise ConfigError(f"{mirror.uri} holds no run.")
    if not (resume and CONFIG_FILE in mirror.names()):
        _refuse_names(mirror.uri, mirror.names())
    staging = Path(tempfile.mkdtemp(prefix="ensemblage-"))
    try:
        mirror.pull(staging)
        yield RunFolder(staging, mirror)
    finally:
        # Results that never reached the store must not vanish with the staging folder.
        if not mirror.is_behind:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _claim(out: str | Path, resume: bool) -> Iterator[Path]:
    path = lasting(out)
    check_destination(out, resume)
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / ".lock", timeout=0, thread_local=False))
        except Timeout:
            raise ConfigError(f"Another process is working in {out}.") from None
        except OSError as error:
            raise ConfigError(f"Cannot write to {out}: {error.strerror}.") from None
        try:
            yield path
        finally:
            # Input that was refused leaves no folder behind.
            if [entry.name for entry in path.glob("*")] == [".lock"]:
                with suppress(OSError):
                    (path / ".lock").unlink()
                    path.rmdir()


def _refuse_names(out: str | Path, names: list[str]) -> None:
    if CONFIG_FILE in names:
        raise ConfigError(f"{out} already holds a run. Pass --resume, or choose another --out.")
    if any(not name.startswith(".") for name in names):
        raise ConfigError(f"{out} is not empty. Choose another --out.")


def _line(epoch: dict[str, Any]) -> str:
    return json.dumps(epoch) + "\n"
