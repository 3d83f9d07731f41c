"""When boosting ends, and which round is kept."""

import math
import time

# A round must lower the loss by this fraction to count against the patience.
_LEAST_GAIN = 1e-4


class Stopping:
    """Is told each round's validation loss, or None without validation examples."""

    def __init__(self, patience: int, seconds: float | None = None) -> None:
        self._patience = patience
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._rounds = self._last_gain = self.best_round = 0
        self._best = self._loss_at_last_gain = math.inf
        self.timed_out = False

    def goes_on(self, loss: float | None) -> bool:
        self._rounds += 1
        if loss is None:
            self.best_round = self._last_gain = self._rounds
        elif loss < self._best:
            self._best, self.best_round = loss, self._rounds
            if loss < self._loss_at_last_gain * (1 - _LEAST_GAIN):
                self._loss_at_last_gain, self._last_gain = loss, self._rounds
        if self._rounds - self._last_gain >= self._patience:
            return False
        self.timed_out = time.monotonic() >= self._deadline
        return not self.timed_out
