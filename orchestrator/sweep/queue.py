"""Decides which trials may start: first the search, then whatever the verdict still needs."""

import math
import statistics

from analysis.sweep.stored import control_of
from orchestrator.sweep.state import SweepState, Trial
from orchestrator.sweep.suggestions import Tried, suggest


class TrialQueue:
    def __init__(self, ledger: SweepState) -> None:
        self._ledger, self._sweep = ledger, ledger.space.sweep
        self._exhausted = self._sweep.strategy != "optuna"
        self._needed: set[int] = set()
        """Points that run to the end, whatever ASHA or the budget say."""

    def ready(self) -> list[Trial]:
        """Trials that could start now. If there are none and none runs, the sweep is over."""
        while not (found := self._waiting()):
            if not (self._add_suggestion() or self._add_needed()):
                break
        return found

    def may_stop(self, trial: Trial) -> bool:
        """ASHA judges a point by its first seed, so that no point ends up with only some."""
        is_first = trial.seed == self._ledger.space.seeds[0]
        return self._sweep.asha and is_first and trial.point not in self._needed

    def is_overdue(self, trial: Trial) -> bool:
        return trial.point not in self._needed and self.is_out_of_time()

    def is_out_of_time(self) -> bool:
        """A sweep without one finished point would have nothing to show, and so goes on."""
        budget = self._sweep.budget or math.inf
        return self._ledger.seconds > budget and self._ledger.winner() is not None

    def _waiting(self) -> list[Trial]:
        found, late = [], self.is_out_of_time()
        for point, trials in enumerate(self._ledger.trials):
            if late and point not in self._needed:
                continue
            awaiting_first_seed = self.may_stop(trials[0]) and trials[0].status != "finished"
            found += [
                t for t in (trials[:1] if awaiting_first_seed else trials) if t.status == "waiting"
            ]
        return found

    def _add_suggestion(self) -> bool:
        ledger = self._ledger
        searched = [t for at, t in enumerate(ledger.trials) if at not in ledger.added_controls]
        if self._exhausted or len(searched) >= self._sweep.sample_count or self.is_out_of_time():
            return False
        settings = suggest(ledger.space, [_as_tried(trials) for trials in searched])
        self._exhausted = settings is None
        if settings is not None:
            if (point := ledger.add(settings)) in ledger.added_controls:
                ledger.added_controls.remove(point)
            ledger.save()
        return not self._exhausted

    def _add_needed(self) -> bool:
        ledger = self._ledger
        if any(trial.status == "running" for trial in ledger):
            return False
        if (winner := ledger.winner()) is not None:
            control = control_of(ledger.points[winner])
            if control not in ledger.points:
                ledger.added_controls.append(ledger.add(control))
                ledger.save()
            point = ledger.points.index(control)
        else:
            # All that ASHA let through has failed, so the best that it stopped gets its turn.
            stopped = [trials[0] for trials in ledger.trials if trials[0].status == "stopped"]
            if not stopped:
                return False
            point = min(stopped, key=lambda trial: (-trial.epoch, trial.loss)).point
        if point in self._needed:
            return False
        self._needed.add(point)
        for trial in ledger.trials[point]:
            if trial.status == "stopped":
                trial.status = "waiting"
        return True


def _as_tried(trials: list[Trial]) -> Tried:
    first = trials[0]
    if any(trial.status == "failed" for trial in trials):
        return Tried(first.settings, math.inf)
    if first.status == "stopped":
        return Tried(first.settings, first.loss, first.epoch)
    losses = [trial.loss or 0 for trial in trials if trial.status == "finished"]
    return Tried(first.settings, statistics.fmean(losses) if losses else None)
