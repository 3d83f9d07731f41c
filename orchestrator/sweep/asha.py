"""The rule of asynchronous successive halving (Li et al. 2020, arXiv:1810.05934)."""

import numpy as np

from analysis.io.run_folder import read_history
from analysis.sweep.stored import epoch_loss
from orchestrator.sweep.state import SweepState


class Rungs:
    """The losses at each epoch of comparison, which a resume reads from the trials' histories.

    Decides as Tune's ASHAScheduler does, whose own rungs are lost on a resume.
    """

    def __init__(self, state: SweepState) -> None:
        sweep, longest = state.space.sweep, state.space.max_epochs()
        self._reduction = sweep.reduction
        self.losses: dict[int, dict[str, float]] = {}
        """By epoch, then by trial."""
        epoch = sweep.grace or max(1, longest // 9)
        while sweep.asha and epoch < longest:
            self.losses[epoch] = {}
            epoch *= sweep.reduction
        for first, *_ in state.trials if self.losses else []:
            for line in read_history(first.path):
                if line["epoch"] in self.losses:
                    self.losses[line["epoch"]][first.name] = epoch_loss(line, state.loss_keys)

    def should_prune(self, trial: str, epoch: int, loss: float) -> bool:
        """Records the loss at a rung. A trial that is already on record there goes on."""
        rung = self.losses[epoch]
        if trial in rung:
            return False
        cutoff = np.nanpercentile(list(rung.values()), 100 / self._reduction) if rung else np.inf
        rung[trial] = loss
        return bool(loss > cutoff)
