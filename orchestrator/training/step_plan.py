"""How many steps a run with a time limit takes, and where in the schedule each of them lies."""

from dataclasses import dataclass, replace
from typing import Self

# A cycle must have lowered the validation loss by this fraction for another to follow...
_WORTH_A_CYCLE = 0.01
# ...and by this fraction of the first epoch's, or a loss that tends to 0 would never end.
_OF_FIRST_LOSS = 0.001
_GROWTH = 2


@dataclass(frozen=True)
class StepPlan:
    """Runs through the rest of the schedule between the steps `start` and `end`.

    The first cycle is the configured schedule, compressed if it does not fit. While the loss still
    falls, longer ones follow. The clock decides only the `budget`, so a resumed run that keeps it
    takes the same steps.

    Attributes:
        total: The steps of the configured schedule.
        budget: The steps that fit in the time.
        wanted: Where this cycle ends if the budget allows; None to use all of it.
        position: Where `start` lies in the configured schedule.
        cycle_start: The step at which this cycle began.
        is_settled: Whether the speed was measured for long enough to keep the budget.
    """

    total: int
    budget: int
    wanted: int | None
    start: int = 0
    position: float = 0.0
    cycle_start: int = 0
    is_settled: bool = False

    @property
    def end(self) -> int:
        return self.budget if self.wanted is None else min(self.wanted, self.budget)

    def position_at(self, step: int) -> float:
        speed = (self.total - self.position) / (self.end - self.start)
        return self.position + (step - self.start) * speed

    def with_budget(self, budget: int, step: int) -> Self:
        """The rate goes on from where it is at `step`, which must lie before both ends."""
        changed = replace(self, budget=budget)
        if changed.end == self.end:
            return changed
        return replace(changed, start=step, position=self.position_at(step))

    def next_cycle(self) -> Self | None:
        """From this one's end, or None if too few steps are left to gain anything."""
        done, left = self.end, self.budget - self.end
        if left < done / 4:
            return None
        # A last cycle must not be shorter than the one before it.
        wanted = done + _GROWTH * done if left >= 2 * _GROWTH * done else None
        # A short cycle could not recover from the full rate.
        position = self.total * max(0.0, 1 - left / done)
        return replace(self, wanted=wanted, start=done, position=position, cycle_start=done)


def still_falls(steps: list[int], losses: list[float], cycle_start: int, unit: float) -> bool:
    """Whether the cycle that has just ended gained enough to expect more from a longer one.

    Args:
        steps: The last step of each epoch.
        losses: Each epoch's validation loss.
        unit: The least size that a gain is a fraction of, for a loss that may be 0 or negative.
    """
    since = cycle_start or steps[-1] / 2
    before = [loss for step, loss in zip(steps, losses, strict=True) if step <= since]
    if not before:  # One epoch.
        return True
    best = min(losses)
    is_late = steps[losses.index(best)] > cycle_start + 0.75 * (steps[-1] - cycle_start)
    needed = max(_WORTH_A_CYCLE * max(abs(best), unit), _OF_FIRST_LOSS * abs(losses[0]))
    return is_late and min(before) - best > needed
