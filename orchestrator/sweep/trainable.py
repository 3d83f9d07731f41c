"""The Tune Trainable, whose actor trains one pack of trials after another."""

import functools
import gc
import queue
import signal
import threading
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import tune

from analysis.io.redaction import redact
from analysis.io.temporary import TemporaryFolder
from orchestrator.cluster.driver_sync import trial_folder
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef
from orchestrator.config.schema import Config
from orchestrator.errors import RunError
from orchestrator.interrupts import Interrupts
from orchestrator.machine import keep_freed_memory
from orchestrator.sweep.reporter import TrialReporter

if TYPE_CHECKING:
    from members.data.loading import Data

TIMEOUT = 180.0
_SECONDS_BETWEEN_REPORTS = 1.0
Reports = dict[str, dict[str, Any]]
"""The latest metrics by trial."""


@dataclass(frozen=True)
class TrialSpec:
    """One trial. At each epoch in `rungs` it waits for the scheduler's decision."""

    name: str
    config: Config
    folder: Path
    rungs: list[int]


@dataclass(frozen=True)
class PackSpec:
    """Trials that train as one stack, or one trial. Tune knows them as the first."""

    trials: list[TrialSpec]
    driver_node: str
    data: "SharedRef[Data]"
    code: SharedRef[CodeSnapshot]
    loss_keys: list[str]
    verbose: bool


class EnsembleTrainable(tune.Trainable):
    """Trains in a thread: no epoch waits for the driver, and no long one delays Ctrl-C.

    Between Tune's calls the driver makes its own, for what has no place in a config or a result.
    """

    def setup(self, config: dict[str, Any]) -> None:
        keep_freed_memory()
        self._scratch = TemporaryFolder()
        self._thread: threading.Thread | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._interrupt()
        return True

    def assign(self, spec: PackSpec) -> None:
        self._spec, self._interrupts = spec, Interrupts()
        self._reporters = {trial.name: TrialReporter(spec.loss_keys) for trial in spec.trials}
        self._events: queue.SimpleQueue[str | list[str] | BaseException] = queue.SimpleQueue()
        self._decisions: queue.SimpleQueue[Collection[str]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def step(self) -> dict[str, Any]:
        """Reports at a rung, at the end, and otherwise once a second."""
        try:
            event = self._events.get(timeout=_SECONDS_BETWEEN_REPORTS)
        except queue.Empty:
            event = "training"
        if isinstance(event, BaseException):
            # Tune then drops this process, whose device or libraries may be in any state.
            raise RunError(redact(f"{type(event).__name__}: {event}"))
        at_rung = event if isinstance(event, list) else []
        self._reports = {
            name: reporter.report() | {"at_rung": name in at_rung}
            for name, reporter in self._reporters.items()
        }
        return self._reports[self._spec.trials[0].name] | {"done": event == "done"}

    def reports(self) -> Reports:
        """Of all the pack's trials, as of the last step."""
        return self._reports

    def decide(self, stopped: Collection[str]) -> None:
        """Answers a report in which trials are at a rung."""
        self._decisions.put(stopped)

    def cleanup(self) -> None:
        self._interrupt()
        self._scratch.remove()

    def _interrupt(self) -> None:
        """Trials that still train write a checkpoint first."""
        if self._thread is not None:
            self._interrupts.received = signal.SIGINT
            self.decide(())
            self._thread.join()
            self._thread = None
            gc.collect()

    def _ask(self, at_rung: list[str]) -> Collection[str]:
        self._events.put(at_rung)
        return self._decisions.get()

    def _run(self) -> None:
        try:
            self._train(self._spec)
        except BaseException as error:
            self._events.put(error)
        else:
            self._events.put("done")

    def _train(self, spec: PackSpec) -> None:
        from orchestrator.sweep.trials import TrialRun, train_trials

        _freeze_imports()
        code, runs = spec.code.get(), []
        with ExitStack() as stack:
            for trial in spec.trials:
                timeout = max(trial.config.cluster.timeout, TIMEOUT)
                folder = stack.enter_context(trial_folder(trial.folder, spec.driver_node, timeout))
                config = code.restore(trial.config, self._scratch.path)
                reporter = self._reporters[trial.name]
                runs.append(TrialRun(trial.name, config, folder, trial.rungs, reporter))
            train_trials(runs, spec.data.get(), self._interrupts, self._ask, spec.verbose)


@functools.cache
def _freeze_imports() -> None:
    """Or each collection between packs would walk through all of torch."""
    gc.freeze()
