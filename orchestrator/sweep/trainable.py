"""The Tune Trainable, whose actor trains one trial after another."""

import gc
import math
import queue
import shutil
import signal
import tempfile
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from analysis.io.redaction import redact
from analysis.io.run_folder import CHECKPOINTS_DIR
from analysis.sweep.stored import epoch_loss
from orchestrator.cluster.driver_sync import trial_folder
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef
from orchestrator.config.schema import Config
from orchestrator.errors import DivergedError, RunError
from orchestrator.interrupts import Interrupted, Interrupts
from orchestrator.machine import keep_freed_memory
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from members.data.loading import Data

METRIC = "validation_loss"
TIMEOUT = 180.0
_SECONDS_BETWEEN_REPORTS = 1.0


@dataclass(frozen=True)
class TrialSpec:
    """One trial. At each epoch in `rungs` it waits for the scheduler's decision."""

    config: Config
    folder: Path
    driver_node: str
    data: "SharedRef[Data]"
    code: SharedRef[CodeSnapshot]
    rungs: list[int]
    loss_keys: list[str]
    verbose: bool


@ray.remote(num_cpus=0)
class TrialRegistry:
    """Holds, by Tune's trial id, what has no place in a config: the spec, and ASHA's decision."""

    def __init__(self) -> None:
        self._specs: dict[str, list[Any]] = {}
        self._pruned: set[str] = set()

    def add(self, trial_id: str, spec: list[Any]) -> None:
        """`spec` is one ObjectRef in a list, so that this process need not import its classes."""
        self._specs[trial_id] = spec

    def take(self, trial_id: str) -> list[Any]:
        return self._specs.pop(trial_id)

    def prune(self, trial_id: str) -> None:
        self._pruned.add(trial_id)

    def is_pruned(self, trial_id: str) -> bool:
        return trial_id in self._pruned


class _TuneReporter(Reporter):
    """Keeps the latest metrics. None is from the test split, which must not steer the search."""

    def __init__(self, loss_keys: list[str]) -> None:
        self._loss_keys = loss_keys
        self.latest = {
            "status": "running",
            "progress": 0,
            "epoch": 0,
            "train_loss": math.nan,
            METRIC: math.nan,
        }
        self.warnings: queue.SimpleQueue[str] = queue.SimpleQueue()

    def warn(self, text: str) -> None:
        self.warnings.put(text)

    def advance(self, step: int, total: int, epochs: int, latest: dict[str, Any] | None) -> None:
        metrics = {"progress": step / total}
        if latest:
            metrics["train_loss"] = latest["train"]["ensemble"]
            metrics[METRIC] = epoch_loss(latest, self._loss_keys)
            metrics["epoch"] = latest["epoch"]
        self.latest |= metrics


class EnsembleTrainable(tune.Trainable):
    """Trains in a thread: no epoch waits for the driver, and no long one delays Ctrl-C."""

    def setup(self, config: dict[str, Any], registry: Any = None) -> None:
        keep_freed_memory()
        self._registry, self._scratch = registry, tempfile.TemporaryDirectory(prefix="ensemblage-")
        self._thread: threading.Thread | None = None
        self._at_rung = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._interrupt()
        return True

    def step(self) -> dict[str, Any]:
        """Reports at a rung, at the end, and otherwise once a second."""
        if self._thread is None:
            self._start()
        elif self._at_rung:
            self._pruned = ray.get(self._registry.is_pruned.remote(self.trial_id), timeout=TIMEOUT)
            self._decided.release()
        try:
            event = self._events.get(timeout=_SECONDS_BETWEEN_REPORTS)
        except queue.Empty:
            event = "training"
        if isinstance(event, BaseException):
            # Tune then drops this process, whose device or libraries may be in any state.
            raise RunError(redact(f"{type(event).__name__}: {event}"))
        self._at_rung, unread = event == "rung", self._reporter.warnings
        warnings = [unread.get() for _ in range(unread.qsize())]
        return self._reporter.latest | {
            "done": event == "done",
            "at_rung": self._at_rung,
            "warnings": warnings,
        }

    def cleanup(self) -> None:
        self._interrupt()
        self._scratch.cleanup()

    def _start(self) -> None:
        (reference,) = ray.get(self._registry.take.remote(self.trial_id), timeout=TIMEOUT)
        self._spec: TrialSpec = ray.get(reference, timeout=TIMEOUT)
        self._interrupts, self._reporter = Interrupts(), _TuneReporter(self._spec.loss_keys)
        self._events: queue.SimpleQueue[str | BaseException] = queue.SimpleQueue()
        self._decided = threading.Semaphore(0)
        self._at_rung, self._pruned = False, False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _interrupt(self) -> None:
        """A trial that still trains writes a checkpoint first."""
        if self._thread is not None:
            self._interrupts.received = signal.SIGINT
            self._decided.release()
            self._thread.join()
            self._thread = None
            gc.collect()

    def _run(self) -> None:
        spec = self._spec
        timeout = max(spec.config.cluster.timeout, TIMEOUT)
        try:
            with (
                suppress(Interrupted),
                trial_folder(spec.folder, spec.driver_node, timeout) as folder,
            ):
                self._train_or_record(
                    spec.code.get().restore(spec.config, Path(self._scratch.name)), folder
                )
        except DivergedError:
            self._reporter.latest |= {"status": "failed", METRIC: math.nan}
        except BaseException as error:
            self._events.put(error)
            return
        self._events.put("done")

    def _train_or_record(self, config: Config, folder: RunFolder) -> None:
        with folder.recording_end():
            try:
                self._train(config, folder)
            except Exception as error:
                if not isinstance(error, RunError):
                    (folder.path / "traceback.txt").write_text(traceback.format_exc())
                raise

    def _train(self, config: Config, folder: RunFolder) -> None:
        from analysis.sweep.metrics import flat_metrics, run_metrics
        from orchestrator.run import Run

        def record_metrics(path: Path) -> None:
            metrics = flat_metrics(run_metrics(path, self._spec.loss_keys))
            folder.update(results={f"final/{name}": value for name, value in metrics.items()})
            self._reporter.latest[METRIC] = metrics[METRIC]  # With patience, not the last epoch's.

        spec = self._spec
        run = Run(config, spec.data.get(), folder, self._reporter, spec.verbose, record_metrics)
        for losses in run.epochs(self._interrupts):
            if losses["epoch"] in spec.rungs and self._interrupts.received is None:
                self._events.put("rung")
                self._decided.acquire()
                if self._pruned:
                    run.prune()
        self._reporter.latest["status"] = "stopped" if self._pruned else "finished"
        if not self._pruned:  # A stopped trial may yet be needed as the control.
            shutil.rmtree(folder.path / CHECKPOINTS_DIR, ignore_errors=True)
