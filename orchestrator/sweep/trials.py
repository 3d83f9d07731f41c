"""Trains the trials of one pack in this process, each as a Run of its own."""

import math
import shutil
import traceback
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from analysis.io.run_folder import CHECKPOINTS_DIR
from analysis.sweep.metrics import flat_metrics, run_metrics
from members.data.loading import Data
from orchestrator.config.schema import Config
from orchestrator.errors import DivergedError, RunError
from orchestrator.interrupts import Interrupted, Interrupts
from orchestrator.run import Run
from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.reporter import METRIC, TrialReporter
from orchestrator.training.pack import Pack, open_pack
from orchestrator.training.trainer import Ready

Decide = Callable[[list[str]], Collection[str]]
"""Given the trials that have reached a rung, it waits for those that ASHA stops."""


@dataclass(frozen=True)
class TrialRun:
    name: str
    config: Config
    folder: RunFolder
    rungs: list[int]
    reporter: TrialReporter


# A trial yields Ready, or None at a rung, where it is sent whether to stop.
_Events = Generator[Ready | None, bool | None, None]


def train_trials(
    trials: Sequence[TrialRun], data: Data, interrupts: Interrupts, decide: Decide, verbose: bool
) -> None:
    """A trial that diverges leaves by itself. Any other error ends them all."""
    with ExitStack() as stack:
        pack, first = None, trials[0].config
        if len(trials) > 1:
            pack = stack.enter_context(open_pack(first.cluster, first.train))
        events = {
            trial.name: stack.enter_context(closing(_train(trial, data, pack, interrupts, verbose)))
            for trial in trials
        }
        waiting: dict[str, Ready] = {}
        due = list(events)
        while due:
            at_rung = _advance(events, dict.fromkeys(due), waiting)
            if at_rung:
                stopped = decide(at_rung)
                _advance(events, {name: name in stopped for name in at_rung}, waiting)
            ready = [waiting[name] for name in events if name in waiting]
            if pack is not None and ready:
                ready = pack.train(ready)
            due = [name for name in events if waiting.get(name) in ready]


def _advance(
    events: dict[str, _Events], answers: dict[str, bool | None], waiting: dict[str, Ready]
) -> list[str]:
    """Runs these trials to their end, to Ready, which joins `waiting`, or to a rung."""
    at_rung = []
    for name, answer in answers.items():
        waiting.pop(name, None)
        with suppress(StopIteration):
            event = events[name].send(answer)
            if event is None:
                at_rung.append(name)
            else:
                waiting[name] = event
    return at_rung


def _train(
    trial: TrialRun, data: Data, pack: Pack | None, interrupts: Interrupts, verbose: bool
) -> _Events:
    folder, reporter, pruned = trial.folder, trial.reporter, False

    def record_metrics(path: Path) -> None:
        metrics = flat_metrics(run_metrics(path, reporter.loss_keys))
        folder.update(results={f"final/{name}": value for name, value in metrics.items()})
        reporter.latest[METRIC] = metrics[METRIC]  # With patience, not the last epoch's.

    try:
        with folder.recording_end(), _keeping_traceback(folder):
            run = Run(trial.config, data, folder, reporter, verbose, record_metrics, pack=pack)
            with closing(run.events(interrupts)) as events:
                for event in events:
                    if isinstance(event, Ready):
                        yield event
                    elif event["epoch"] in trial.rungs and interrupts.received is None:
                        pruned = bool((yield None))
                        if pruned:
                            run.prune()
            if not pruned:  # A stopped trial may yet be needed as the control.
                shutil.rmtree(folder.path / CHECKPOINTS_DIR, ignore_errors=True)
    except Interrupted:
        return
    except DivergedError:
        reporter.latest |= {"status": "failed", METRIC: math.nan, "done": True}
    else:
        reporter.latest |= {"status": "stopped" if pruned else "finished", "done": True}


@contextmanager
def _keeping_traceback(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, RunError):
            (folder.path / "traceback.txt").write_text(traceback.format_exc())
        raise
