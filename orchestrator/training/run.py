"""One run from start to end: its folder, its restarts and its final status."""

import errno
import importlib.metadata
import uuid
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from members.data.base import Data
from orchestrator.config import Config
from orchestrator.config_files import dump_config, load_config
from orchestrator.errors import RunError, WorkerLostError
from orchestrator.interrupts import Interrupts
from orchestrator.progress import Reporter
from orchestrator.run_folder import RunFolder, write_whole
from orchestrator.training.crew import Crew, local_crew, local_device
from orchestrator.training.job import plan_job
from orchestrator.training.loop import Loop
from orchestrator.training.resuming import check_continues, with_stored_fusing


class Run:
    """Checks everything and fills in the folder when made; trains as `epochs` is iterated.

    A folder that already holds a run is continued.
    """

    def __init__(
        self,
        config: Config,
        data: Data,
        folder: RunFolder,
        reporter: Reporter,
        verbose: bool = False,
    ) -> None:
        self._data, self._folder, self._reporter, self._verbose = data, folder, reporter, verbose
        self._cut_short = False
        file, record = folder.path / "config.yaml", folder.record()
        stored = load_config(file) if record else None
        self._job, self.config = plan_job(with_stored_fusing(config, stored) if stored else config, data)
        if stored is not None:
            check_continues(self.config, stored, record["fingerprint"] == data.fingerprint)
        self.is_trained = record.get("status") == "finished"
        if self.is_trained:
            return
        if self.config.cluster.workers:
            from orchestrator.cluster.resources import check_this_machine

            check_this_machine(self.config.cluster)
        else:
            local_device(self.config.cluster)
        with self._explaining_full_disk():
            write_whole(file, dump_config(self.config).encode())
            folder.update(
                id=record.get("id", uuid.uuid4().hex),
                name=record.get("name", folder.location.partition("?")[0].rstrip("/").rpartition("/")[2]),
                status="running",
                error=None,
                fingerprint=data.fingerprint,
                versions={name: _version(name) for name in ("ensemblage", "torch")},
            )
        folder.publish()

    def cut_short(self) -> None:
        """Makes `epochs` write its outputs and end, instead of training another epoch."""
        self._cut_short = True

    def epochs(self, interrupts: Interrupts | None = None) -> Generator[dict[str, Any], None, None]:
        """Yields each epoch's losses once, then writes the model and its predictions."""
        if self.is_trained:
            return
        interrupts = interrupts or Interrupts()
        try:
            with self._explaining_full_disk(), ExitStack() as stack:
                if self.config.cluster.workers:
                    from orchestrator.cluster.session import ray_session

                    stack.enter_context(ray_session(self.config.cluster, self._verbose))
                yield from self._attempts(interrupts)
        except BaseException as error:
            failed = isinstance(error, Exception)
            with suppress(OSError, RunError):
                self._folder.update(
                    status="failed" if failed else "interrupted",
                    error=f"{type(error).__name__}: {error}" if failed else None,
                )
                self._folder.publish()
            raise
        self.is_trained = True

    def _attempts(self, interrupts: Interrupts) -> Iterator[dict[str, Any]]:
        failures, yielded, restarts = 0, 0, 0
        while True:
            loop = None
            try:
                with self._crew(recovering=restarts > 0) as crew:
                    self._folder.update(workers=crew.places, server=crew.server, restarts=restarts)
                    loop = Loop(self._job, self.config, crew, self._folder, self._reporter)
                    with self._reporter.training(), interrupts.deferred():
                        for losses in loop.epochs(interrupts):
                            if losses["epoch"] > yielded:
                                yielded = losses["epoch"]
                                yield losses
                            if self._cut_short:
                                break
                        loop.checkpoint()
                    self._finish(loop)
                return
            except WorkerLostError as error:
                interrupts.raise_if_received()
                failures = 1 if loop and loop.saved_step > loop.first_step else failures + 1
                if failures > self.config.cluster.restarts:
                    raise RunError(f"{error} No restarts are left (cluster.restarts).") from None
                restarts += 1
                self._reporter.warn(f"{error} Restarting from the last checkpoint.")

    def _crew(self, recovering: bool) -> AbstractContextManager[Crew]:
        if not self.config.cluster.workers:
            return local_crew(self._job, self.config.cluster)
        from orchestrator.cluster.ray_crew import ray_crew

        return ray_crew(self._job, self.config.cluster, self._reporter, recovering)

    def _finish(self, loop: Loop) -> None:
        standing = loop.standing
        if standing.best_epoch is not None:
            self._reporter.note(
                f"Keeping epoch {standing.best_epoch} of {len(standing.history)}, "
                "the best on validation."
            )
        loop.export(self._data)
        self._folder.update(
            status="finished",
            epochs=len(standing.history),
            best_epoch=standing.best_epoch,
            timing=standing.timing(self._job.schedule.examples),
        )

    @contextmanager
    def _explaining_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise RunError(
                f"The disk that holds {self._folder.path} is full. Earlier checkpoints are whole: "
                "free some space and pass --resume."
            ) from None


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
