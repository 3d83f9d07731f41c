"""Decides which trials may start: first the search, then whatever the verdict still needs."""

import math

from analysis.sweep.stored import Trial, control_of, is_joint
from orchestrator.sweep.state import SweepState
from orchestrator.sweep.suggestions import random_points, suggest


class TrialQueue:
    def __init__(self, state: SweepState) -> None:
        self._state, self._sweep = state, state.space.sweep
        self._exhausted = self._sweep.strategy != "optuna"
        self._needed: set[int] = set()
        """Points that run to the end, whatever ASHA or the budget say."""
        self._is_late = False
        self.slots = 1
        """How many trials can run at once."""

    def ready(self) -> list[Trial]:
        """Trials that could start now. If there are none and none runs, the sweep is over."""
        while not (found := self._waiting()):
            if not (self._add_suggestions() or self._add_needed()):
                break
        return found

    def may_prune(self, trial: Trial) -> bool:
        """ASHA compares a point by its first seed, so that no point ends up with only some."""
        is_first = trial.seed == self._state.space.seeds[0]
        return self._sweep.asha and is_first and trial.point not in self._needed

    def is_overdue(self, trial: Trial) -> bool:
        return trial.point not in self._needed and self._is_out_of_time()

    def next_to_pack(self, ready: list[Trial]) -> list[Trial]:
        """With a budget, packs grow with what is done: one that is cut short finishes nothing."""
        if self._sweep.budget is None:
            return ready
        if self._state.winner() is None:
            return ready[:1]
        count = len(self._state.complete()) * self.slots
        points = list(dict.fromkeys(trial.point for trial in ready))[:count]
        return [trial for trial in ready if trial.point in points]

    def _is_out_of_time(self) -> bool:
        """A sweep without one finished point would have nothing to show, and so goes on."""
        budget, state = self._sweep.budget, self._state
        if budget is not None and not self._is_late and state.winner() is not None:
            self._is_late = state.seconds + self._control_seconds() > budget
        return self._is_late

    def _control_seconds(self) -> float:
        """The time to keep back: as long as the winner took, on all seeds."""
        state, winner = self._state, self._state.winner()
        if winner is None or not any(map(is_joint, (*state.points, *state.space.extremes))):
            return 0.0
        longest = max(state.duration(trial) for trial in state.trials[winner])
        return longest * math.ceil(len(state.seeds) / self.slots)

    def _waiting(self) -> list[Trial]:
        found, late = [], self._is_out_of_time()
        for point, trials in enumerate(self._state.trials):
            if late and point not in self._needed:
                continue
            awaiting_first_seed = self.may_prune(trials[0]) and trials[0].status != "finished"
            found += [
                t for t in (trials[:1] if awaiting_first_seed else trials) if t.status == "waiting"
            ]
        return found

    def _add_suggestions(self) -> bool:
        """Several at once can share a stack. `auto` asks for those that no result would change."""
        state, pack = self._state, self._sweep.pack
        count = random_points(state.space) - len(state.points) if pack == "auto" else pack
        added = [self._add_suggestion() for _ in range(max(1, count))]
        return any(added)

    def _add_suggestion(self) -> bool:
        state = self._state
        searched = [t for at, t in enumerate(state.trials) if at not in state.added_controls]
        if self._exhausted or len(searched) >= self._sweep.sample_count or self._is_out_of_time():
            return False
        settings = suggest(state.space, searched)
        self._exhausted = settings is None
        if settings is not None:
            if (point := state.add(settings)) in state.added_controls:
                state.added_controls.remove(point)
            state.save()
        return not self._exhausted

    def _add_needed(self) -> bool:
        state = self._state
        if any(trial.status == "running" for trial in state):
            return False
        if (winner := state.winner()) is not None:
            control = control_of(state.points[winner])
            if control not in state.points:
                state.added_controls.append(state.add(control))
                state.save()
            point = state.points.index(control)
        else:
            # All that ASHA let through has failed, so the best that it stopped gets its turn.
            stopped = [trials[0] for trials in state.trials if trials[0].status == "stopped"]
            if not stopped:
                return False
            point = min(stopped, key=lambda trial: (-(trial.epochs or 0), trial.loss)).point
        if point in self._needed:
            return False
        self._needed.add(point)
        for trial in state.trials[point]:
            if trial.status == "stopped":
                trial.status = "waiting"
        return True
