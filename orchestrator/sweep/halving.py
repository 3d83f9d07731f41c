"""Tune's ASHA, with its rungs rebuilt from the trials' histories when a sweep is resumed."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from analysis.io.run_folder import read_history
from analysis.sweep.stored import Trial
from orchestrator.sweep.state import SweepState


class Halving:
    def __init__(self, state: SweepState) -> None:
        space, sweep = state.space, state.space.sweep
        longest = space.max_epochs()
        grace = min(longest, sweep.grace or max(1, longest // 9))
        self.rungs = [grace]
        while self.rungs[-1] * sweep.reduction < longest:
            self.rungs.append(self.rungs[-1] * sweep.reduction)
        self._asha: Any = ASHAScheduler(
            "epoch",
            "loss",
            "min",
            max_t=longest + 1,
            grace_period=grace,
            reduction_factor=sweep.reduction,
        )
        for first, *_ in state.trials:
            for line in read_history(first.path):
                if line["epoch"] in self.rungs:
                    self.trails(first, line["epoch"], line["validation"]["ensemble"])

    def trails(self, trial: Trial, epoch: int, loss: float) -> bool:
        """Records the loss at a rung. A trial that is already on record there goes on."""
        entry = SimpleNamespace(trial_id=trial.name)
        self._asha.on_trial_add(None, entry)
        decision = self._asha.on_trial_result(None, entry, {"epoch": epoch, "loss": loss})
        return bool(decision == ASHAScheduler.STOP)
