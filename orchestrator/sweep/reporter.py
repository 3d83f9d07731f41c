"""What a trial tells Tune. Imports no torch, so that a new actor reports at once."""

import math
import queue
from typing import Any

from analysis.sweep.stored import epoch_loss
from orchestrator.progress import Reporter

METRIC = "validation_loss"


class TrialReporter(Reporter):
    """Keeps the latest metrics. None is from the test split, which must not steer the search."""

    def __init__(self, loss_keys: list[str]) -> None:
        self.loss_keys = loss_keys
        self.latest: dict[str, Any] = {
            "status": "running",
            "progress": 0,
            "epoch": 0,
            "train_loss": math.nan,
            METRIC: math.nan,
            "done": False,
        }
        self._warnings: queue.SimpleQueue[str] = queue.SimpleQueue()

    def warn(self, text: str) -> None:
        self._warnings.put(text)

    def advance(self, step: int, total: int, epochs: int, latest: dict[str, Any] | None) -> None:
        metrics = {"progress": step / total}
        if latest:
            metrics["train_loss"] = latest["train"]["ensemble"]
            metrics[METRIC] = epoch_loss(latest, self.loss_keys)
            metrics["epoch"] = latest["epoch"]
        self.latest |= metrics

    def report(self) -> dict[str, Any]:
        """The metrics, and the warnings since the last report. For another thread."""
        latest = dict(self.latest)
        return latest | {"warnings": [self._warnings.get() for _ in range(self._warnings.qsize())]}
