"""Measures a run's speed, and fits its steps into the time that is left."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrator.training.step_plan import StepPlan

# The first calls also pay for imports, compilation and loader processes.
_WARMUP_CALLS = 2
_SHORTEST_MEASUREMENT = 0.2
_PROBE_FRACTION, _LONGEST_PROBE = 0.15, 10.0
# Of the whole limit: how far the end may drift before the budget changes again.
_LATE, _EARLY = 0.03, 0.05
_LEAST_FRACTION = 0.1
_FOR_TREES, _MOST_FOR_TREES_LATER = 0.35, 0.1


@dataclass(frozen=True)
class TimeLimit:
    """The time that one fit has for its steps and its predictions.

    Attributes:
        seconds: The whole command's limit.
        ends_at: On the monotonic clock.
        may_extend: Whether it may train beyond `train.epochs`.
        predictions: How many times all the examples will be predicted afterwards.
    """

    seconds: float
    ends_at: float
    may_extend: bool = False
    predictions: float = 1.0

    def for_trees(self) -> float:
        """Seconds for the trees, which come first and leave the networks what they do not need."""
        return _FOR_TREES * max(self.ends_at - time.monotonic(), _LEAST_FRACTION * self.seconds)

    def after_trees(self, seconds: float) -> "TimeLimit":
        """Leaves time for their further predictions. They took `seconds`, with one on all rows."""
        further = min(seconds * (self.predictions - 1), _MOST_FOR_TREES_LATER * self.seconds)
        return replace(self, ends_at=self.ends_at - further)


class Planner:
    """For one attempt at training. `predicting` measures the seconds that the export will take."""

    def __init__(self, limit: TimeLimit, plan: StepPlan, predicting: Callable[[], float]) -> None:
        # Even where loading has used up the limit, the user gets a model that has learnt something.
        least = time.monotonic() + _LEAST_FRACTION * limit.seconds
        self._limit, self._least = limit, least
        self._predicting, self._export_seconds = predicting, 0.0
        self._probe = min(
            _LONGEST_PROBE, _PROBE_FRACTION * (max(limit.ends_at, least) - time.monotonic())
        )
        self._is_resumed, self._calls = plan.is_settled, 0
        self._marks: list[tuple[float, int]] = []

    def revised(self, plan: StepPlan, step: int) -> StepPlan:
        """To call whenever the workers have trained. Mostly gives the same plan back."""
        self._calls += 1
        if self._calls == _WARMUP_CALLS:
            self._export_seconds = self._limit.predictions * self._predicting()
        now = time.monotonic()
        left = max(self._limit.ends_at - self._export_seconds, self._least) - now
        if self._calls >= _WARMUP_CALLS:
            self._marks.append((now, step))
        measured = now - self._marks[0][0] if self._marks else 0.0
        if step == plan.end and not plan.is_settled and len(self._marks) > 1:
            fitting = step + max(0, int(left / self._seconds_per_step()))
            return replace(plan, wanted=step, budget=fitting, is_settled=True)
        if step == plan.end or measured < _SHORTEST_MEASUREMENT:
            return plan
        per_step = self._seconds_per_step()
        fitting = step + max(1, int(left / per_step))
        if not plan.is_settled:
            return replace(plan.with_budget(fitting, step), is_settled=measured >= self._probe)
        overrun = (plan.budget - fitting) * per_step / self._limit.seconds
        # More steps at the end of the schedule, where the rate is near 0, would gain nothing.
        may_lengthen = not self._is_resumed and plan.position_at(step) < 0.9 * plan.total
        if measured >= self._probe and (overrun > _LATE or (may_lengthen and overrun < -_EARLY)):
            return plan.with_budget(fitting, step)
        return plan

    def _seconds_per_step(self) -> float:
        """Over the later half of the calls, with the validation and checkpoints among them."""
        (began, first), (ended, last) = self._marks[(len(self._marks) - 1) // 2], self._marks[-1]
        return (ended - began) / (last - first)
