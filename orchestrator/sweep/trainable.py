"""The Tune actor, which trains one trial after another."""

import gc
import queue
import shutil
import signal
import tempfile
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray import tune

from orchestrator.cluster.driver_sync import trial_folder
from orchestrator.cluster.shipping import SharedRef
from orchestrator.config.schema import Config
from orchestrator.errors import DivergedError, RunError
from orchestrator.interrupts import Interrupted, Interrupts
from orchestrator.machine import keep_freed_memory
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import RunFolder

_SECONDS_BETWEEN_REPORTS = 1.0


@dataclass(frozen=True)
class TrialSpec:
    """One trial. At each epoch in `rungs` it waits to hear whether it may go on."""

    config: Config
    folder: Path
    driver_node: str
    data: SharedRef
    luggage: SharedRef
    rungs: list[int]
    verbose: bool


class _Progress(Reporter):
    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}
        self.warnings: queue.SimpleQueue[str] = queue.SimpleQueue()

    def warn(self, text: str) -> None:
        self.warnings.put(text)

    def advance(self, step: int, total: int, epochs: int, latest: dict[str, Any] | None) -> None:
        losses = (
            {"epoch": latest["epoch"], "loss": latest["validation"]["ensemble"]} if latest else {}
        )
        self.latest = {"progress": step / total, **losses}


class TrialActor(tune.Trainable):
    """Trains in a thread: no epoch waits for the driver, and no long one delays Ctrl-C."""

    def setup(self, config: dict[str, Any]) -> None:
        keep_freed_memory()
        self._scratch = tempfile.TemporaryDirectory(prefix="ensemblage-")
        self._thread: threading.Thread | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._halt()
        return True

    def begin(self, order: TrialSpec) -> None:
        self._interrupts, self._progress = Interrupts(), _Progress()
        self._events: queue.SimpleQueue[str | BaseException] = queue.SimpleQueue()
        self._go_on = threading.Semaphore(0)
        self._at_rung = self._trailing = False
        self._thread = threading.Thread(target=self._work, args=(order,), daemon=True)
        self._thread.start()

    def prune(self) -> None:
        self._trailing = True

    def step(self) -> dict[str, Any]:
        if self._at_rung:
            self._go_on.release()
        try:
            event = self._events.get(timeout=_SECONDS_BETWEEN_REPORTS)
        except queue.Empty:
            event = "training"
        if isinstance(event, BaseException):
            # Tune then drops this process, whose device or libraries may be in any state.
            raise RunError(f"{type(event).__name__}: {event}")
        self._at_rung, unread = event == "rung", self._progress.warnings
        warnings = [unread.get() for _ in range(unread.qsize())]
        told = {"done": event == "done", "at_rung": self._at_rung, "warnings": warnings}
        return self._progress.latest | told

    def cleanup(self) -> None:
        self._halt()
        self._scratch.cleanup()

    def _halt(self) -> None:
        """A trial that still trains writes a checkpoint first."""
        if self._thread is not None:
            self._interrupts.received = signal.SIGINT
            self._go_on.release()
            self._thread.join()
            self._thread = None
            gc.collect()

    def _work(self, order: TrialSpec) -> None:
        try:
            timeout = order.config.cluster.timeout
            with trial_folder(order.folder, order.driver_node, max(timeout, 180)) as folder:
                config = order.luggage.get().restore(order.config, Path(self._scratch.name))
                self._train_or_record(replace(order, config=config), folder)
        except (DivergedError, Interrupted):
            self._events.put("done")
        except BaseException as error:
            self._events.put(error)
        else:
            self._events.put("done")

    def _train_or_record(self, order: TrialSpec, folder: RunFolder) -> None:
        try:
            self._train(order, folder)
        except Exception as error:
            with suppress(OSError, RunError):
                if not isinstance(error, RunError):
                    (folder.path / "traceback.txt").write_text(traceback.format_exc())
                folder.update(status="failed", error=f"{type(error).__name__}: {error}")
                folder.publish()
            raise

    def _train(self, order: TrialSpec, folder: RunFolder) -> None:
        from analysis.sweep.metrics import flat_metrics, run_metrics
        from orchestrator.run import Run

        def conclude(path: Path) -> None:
            figures = flat_metrics(run_metrics(path))
            folder.update(results={f"final/{name}": value for name, value in figures.items()})

        run = Run(order.config, order.data.get(), folder, self._progress, order.verbose, conclude)
        for losses in run.epochs(self._interrupts):
            if losses["epoch"] in order.rungs and self._interrupts.received is None:
                self._events.put("rung")
                self._go_on.acquire()
                if self._trailing:
                    run.prune()
        if not self._trailing:  # A stopped trial may yet be needed as the control.
            shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
            folder.publish()
