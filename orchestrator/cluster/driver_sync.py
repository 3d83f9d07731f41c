"""Keeps the folder of a trial on another node in step with its home on the driver's."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.io.atomic import atomic_write
from orchestrator.errors import RunError
from orchestrator.storage.run_folder import RunFolder, in_copying_order


@contextmanager
def trial_folder(home: Path, node: str, timeout: float) -> Iterator[RunFolder]:
    """The folder itself on the driver's node, elsewhere a copy: no disk need be shared."""
    if ray.get_runtime_context().get_node_id() == node:
        yield RunFolder(home)
        return
    with tempfile.TemporaryDirectory(prefix="ensemblage-") as staging:
        courier = DriverSync(home, node, timeout)
        courier.pull(Path(staging))
        yield RunFolder(Path(staging), cast(Any, courier))


class DriverSync:
    """Stands in for a RemoteSync, with Ray tasks on the driver's node as the store."""

    def __init__(self, home: Path, node: str, timeout: float) -> None:
        self.uri, self._home, self._timeout = str(home), home, timeout
        self._there = NodeAffinitySchedulingStrategy(node, soft=False)
        self._sent: dict[str, tuple[int, int]] = {}

    def pull(self, folder: Path) -> None:
        for name in self._at_home(_stamps, self._home):
            atomic_write(folder / name, self._at_home(_read, self._home / name))
        self._sent = _stamps(folder)

    def push(self, folder: Path) -> None:
        stamps = _stamps(folder)
        for name in in_copying_order(stamps):
            if self._sent.get(name) != stamps[name]:
                self._at_home(atomic_write, self._home / name, (folder / name).read_bytes())
        if gone := [self._home / name for name in self._sent.keys() - stamps.keys()]:
            self._at_home(_remove, gone)
        self._sent = stamps

    def _at_home(self, function: Callable[..., Any], *arguments: Any) -> Any:
        task: Any = ray.remote(function).options(num_cpus=0, scheduling_strategy=self._there)
        try:
            return ray.get(task.remote(*arguments), timeout=self._timeout)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Cannot reach {self._home} on the driver's node: {cause}") from None


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    files = {file.relative_to(folder): file.stat() for file in folder.rglob("*") if file.is_file()}
    return {
        name.as_posix(): (status.st_mtime_ns, status.st_size)
        for name, status in files.items()
        if not any(part.startswith(".") for part in name.parts)
    }


def _read(file: Path) -> bytes:
    return file.read_bytes()


def _remove(files: list[Path]) -> None:
    """Only checkpoints ever go, and each goes whole."""
    for folder in {file.parent for file in files if file.parent.name.startswith("step-")}:
        shutil.rmtree(folder, ignore_errors=True)
