"""Where each trial stands. The sweep's folder holds all of it, so any process can take over."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from analysis.io.atomic import atomic_write
from analysis.sweep.labels import describe
from analysis.sweep.stored import FORMAT, Settings, best_point, trial_name
from orchestrator.config.files import dump_config
from orchestrator.config.schema import Config
from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.space import Space

ENDED = ("finished", "stopped", "failed")


@dataclass(eq=False)
class Trial:
    """`status` is "waiting", "running" or one of ENDED, and `loss` the latest on validation."""

    point: int
    seed: int
    settings: Settings
    folder: RunFolder
    status: str = "waiting"
    loss: float | None = None
    epoch: int = 0
    progress: float = 0.0
    error: str | None = None
    deaths: int = 0

    @property
    def name(self) -> str:
        return trial_name(self.point, self.seed)

    def open(self, config: Config, fingerprint: str, keys: list[str]) -> None:
        """Starts the run folder, so that even a trial that dies at once is on record."""
        atomic_write(self.folder.path / "config.yaml", dump_config(config).encode())
        self.folder.update(
            id=self.folder.record().get("id", uuid.uuid4().hex),
            name=f"{self.name} {describe(self.settings, keys)}"[:250],
            status="running",
            error=None,
            fingerprint=fingerprint,
        )

    def read(self) -> None:
        """Takes over what the folder says. Whatever did not end there waits for its turn."""
        record = self.folder.record()
        self.status = record["status"] if record.get("status") in ENDED else "waiting"
        self.error = record.get("error")
        self.epoch = record.get("epochs", self.epoch)
        self.loss = record.get("results", {}).get("final/validation_loss", self.loss)
        if record.get("status") == "running":
            self.folder.update(status="interrupted")

    def fail(self, error: str) -> None:
        self.folder.update(status="failed", error=error)
        self.read()


class SweepState:
    def __init__(self, folder: RunFolder, space: Space) -> None:
        self.folder, self.space = folder, space
        self.points: list[dict[str, Any]] = []
        self.trials: list[list[Trial]] = []
        stored = folder.record().get("sweep", {})
        self.added_controls: list[int] = stored.get("added_controls", [])
        self._began = time.monotonic() - stored.get("seconds", 0)
        for settings in stored.get("points", []):
            self.add(settings)
        for settings in space.points:
            self.add(settings)
        for trial in self:
            # Only divergence is sure to happen again.
            if trial.status == "failed" and not str(trial.error).startswith("DivergedError"):
                trial.status = "waiting"

    def __iter__(self) -> Iterator[Trial]:
        return (trial for trials in self.trials for trial in trials)

    @property
    def seconds(self) -> float:
        """Time spent on the sweep, over all its sittings."""
        return time.monotonic() - self._began

    def add(self, settings: dict[str, Any]) -> int:
        if settings in self.points:
            return self.points.index(settings)
        point, root = len(self.points), self.folder.path / "trials"
        self.points.append(settings)
        self.trials.append(
            [
                Trial(point, seed, settings, RunFolder(root / trial_name(point, seed)))
                for seed in self.space.seeds
            ]
        )
        for trial in self.trials[point]:
            trial.read()
        return point

    def save(self, **fields: Any) -> None:
        sweep = {
            "format": FORMAT,
            "keys": self.space.keys,
            "seeds": self.space.seeds,
            "seconds": self.seconds,
            "points": self.points,
            "added_controls": self.added_controls,
        }
        self.folder.update(**fields, sweep=sweep)

    def complete(self) -> dict[int, float]:
        """The mean validation loss of each point that finished on all its seeds."""
        return {
            point: sum(trial.loss or 0 for trial in trials) / len(trials)
            for point, trials in enumerate(self.trials)
            if all(trial.status == "finished" for trial in trials)
        }

    def winner(self) -> int | None:
        return best_point(self.complete(), self.points)
