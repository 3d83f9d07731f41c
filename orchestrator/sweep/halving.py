"""Tune's ASHA, with its rungs rebuilt from the trials' histories when a sweep is resumed."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from orchestrator.sweep.state import SweepState, Trial


class Halving:
    def __init__(self, ledger: SweepState) -> None:
        space, sweep = ledger.space, ledger.space.sweep
        longest = max(space.config_at(point).train.epochs for point in space.extremes)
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
        for first, *_ in ledger.trials:
            for line in first.folder.history():
                if line["epoch"] in self.rungs:
                    self.trails(first, line["epoch"], line["validation"]["ensemble"])

    def trails(self, trial: Trial, epoch: int, loss: float) -> bool:
        """Records the loss at a rung. A trial that is already on record there goes on."""
        entry = SimpleNamespace(trial_id=trial.name)
        self._asha.on_trial_add(None, entry)
        decision = self._asha.on_trial_result(None, entry, {"epoch": epoch, "loss": loss})
        return bool(decision == ASHAScheduler.STOP)
