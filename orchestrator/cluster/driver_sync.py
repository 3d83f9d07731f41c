"""Syncs the folder of a trial on another node with the sweep's folder on the driver's node."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.io.atomic import atomic_write
from analysis.io.temporary import TemporaryFolder
from orchestrator.errors import RunError
from orchestrator.storage.remote_sync import RemoteSync, file_versions
from orchestrator.storage.run_folder import RunFolder


@contextmanager
def trial_folder(path: Path, node: str, timeout: float) -> Iterator[RunFolder]:
    """Opens `path` on the driver's node, and elsewhere a synced copy: no disk need be shared."""
    if ray.get_runtime_context().get_node_id() == node:
        yield RunFolder(path)
        return
    with TemporaryFolder() as staging:
        yield RunFolder(staging, RemoteSync(DriverFolder(path, node, timeout), staging))


class DriverFolder:
    """A store for RemoteSync that reaches a folder through Ray tasks on its node."""

    def __init__(self, path: Path, node: str, timeout: float) -> None:
        self.uri, self._path, self._timeout = str(path), path, timeout
        self._on_node = NodeAffinitySchedulingStrategy(node, soft=False)

    def files(self) -> list[str]:
        return list(self._call(file_versions, self._path))

    def download(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            atomic_write(folder / name, self._call(Path.read_bytes, self._path / name))

    def upload(self, name: str, content: BinaryIO) -> None:
        self._call(atomic_write, self._path / name, content.read())

    def delete(self, names: list[str]) -> None:
        self._call(_delete, [self._path / name for name in names])

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        task: Any = ray.remote(function).options(num_cpus=0, scheduling_strategy=self._on_node)
        try:
            return ray.get(task.remote(*arguments), timeout=self._timeout)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Cannot reach {self._path} on the driver's node: {cause}") from None


def _delete(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
        with suppress(OSError):
            file.parent.rmdir()
