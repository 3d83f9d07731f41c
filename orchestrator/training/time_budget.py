"""Divides `train.time_limit` among the parts of a command."""

import time

from members.data.loading import Data
from orchestrator.config.schema import Config
from orchestrator.training.planner import TimeLimit

# The rest is for the estimates' errors.
_PLANNED = 0.97
_FOR_BASELINES = 0.12
# What follows the training, in seconds of a machine that counts to a million in _COUNTING.
_COUNTING = 0.015
_ANALYSIS, _PER_OUTPUT, _LOGGING, _EXIT = 3.0, 2e-7, 1.5, 0.7
_LEAVING_RAY = 2.0
EXPLAINED_ROWS = 20_000
"""The rows that the report's explanation of a table predicts."""


class TimeBudget:
    """`began` is the command's start, on the monotonic clock."""

    def __init__(self, seconds: float, began: float, is_tracked: bool) -> None:
        self.seconds, self._began = seconds, began
        self._slowness = _slowness()
        closing = _EXIT + _LOGGING if is_tracked else _EXIT
        self._ends_at = began + _PLANNED * seconds - self._slowness * closing

    @property
    def for_baselines(self) -> float:
        """They size their samples by these seconds, as if on that machine."""
        return _FOR_BASELINES * self.seconds / max(1.0, self._slowness)

    def first_fit(
        self, config: Config, data: Data, may_extend: bool, has_baselines: bool
    ) -> TimeLimit:
        """Leaves time for the analysis, and for a refit, which is slower by its further rows."""
        rows = {name: len(split) for name, split in data.splits.items()}
        members = config.ensemble.total + len(config.ensemble.trees) * config.ensemble.fold_count
        outputs = sum(rows.values()) * members * (data.info.outputs + 1)
        now = time.monotonic()
        left = self._ends_at - now - self._slowness * (_ANALYSIS + _PER_OUTPUT * outputs)
        if config.train.baselines and not has_baselines:  # The linear one: a member is the other.
            left -= _FOR_BASELINES * self.seconds / 2
        if config.cluster.workers:
            left -= self._slowness * _LEAVING_RAY
        if config.train.refit:
            further = rows["test"] + (rows["validation"] if data.folds is None else 0)
            left /= 2 + further / rows["train"]
        predictions = 1 + EXPLAINED_ROWS / sum(rows.values()) if data.is_table else 1
        return TimeLimit(self.seconds, now + left, may_extend, predictions)

    def refit(self) -> TimeLimit:
        return TimeLimit(self.seconds, self._ends_at)

    def overrun_warning(self) -> str | None:
        taken = time.monotonic() - self._began
        if taken <= 1.1 * self.seconds:
            return None
        return (
            f"This took {taken:,.0f} s, over train.time_limit={self.seconds:g}. Loading, "
            "predicting and the analysis cannot be cut short: raise the limit, or set data.limit."
        )


def _slowness() -> float:
    """How many times slower this process is than the machine of the constants, as it is loaded."""
    began = time.perf_counter()
    for _ in range(5_000_000):
        pass
    return (time.perf_counter() - began) / (5 * _COUNTING)
