"""The driver's state. The sweep's folder holds all of it, so any process can resume."""

import time
from typing import Any

from analysis.sweep.labels import describe
from analysis.sweep.stored import FORMAT, StoredSweep, Trial, shared_loss_keys
from orchestrator.config.schema import Config
from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.space import Space

ENDED = ("finished", "stopped", "failed")


class SweepState(StoredSweep):
    """Here a trial's status is "waiting", "running" or one of ENDED."""

    def __init__(self, folder: RunFolder, space: Space) -> None:
        stored = folder.record().get("sweep", {})
        self._started: dict[Trial, float] = {}
        self._durations: dict[Trial, float] = {}
        super().__init__(folder.path, space.keys, space.seeds, stored.get("points", []))
        self.folder, self.space = folder, space
        self.added_controls: list[int] = stored.get("added_controls", [])
        self.loss_keys = stored.get("loss_keys", []) if stored else shared_loss_keys(space.keys)
        self._began = time.monotonic() - stored.get("seconds", 0)
        for settings in space.points:
            self.add(settings)
        for trial in self:
            # Only divergence is sure to happen again.
            if trial.status == "failed" and not str(trial.error).startswith("DivergedError"):
                trial.status = "waiting"

    @property
    def seconds(self) -> float:
        """Time spent on the sweep, before and after any resume."""
        return time.monotonic() - self._began

    def read(self, trial: Trial) -> None:
        """Updates a trial that is not running. Unless it has ended, it waits for its turn."""
        super().read(trial)
        if trial in self._started:
            self._durations[trial] = self.seconds - self._started.pop(trial)
        if trial.status == "running":
            RunFolder(trial.path).update(status="interrupted")
        if trial.status not in ENDED:
            trial.status = "waiting"

    def start(self, trial: Trial, config: Config, fingerprint: str) -> None:
        """Starts the run folder, so that even a trial that dies at once is on record."""
        name = f"{trial.name} {describe(trial.settings, self.keys)}"[:250]
        RunFolder(trial.path).start(config, fingerprint, name=name)
        trial.status = "running"

    def start_clock(self, trial: Trial) -> None:
        """Called once it has a process, whose start no later trial will wait for."""
        self._started[trial] = self.seconds

    def duration(self, trial: Trial) -> float:
        """The seconds that an ended trial took; if that was before a resume, its training."""
        if trial not in self._durations:
            timing = RunFolder(trial.path).record().get("timing", {})
            self._durations[trial] = timing.get("seconds", 0.0)
        return self._durations[trial]

    def fail(self, trial: Trial, error: str) -> None:
        RunFolder(trial.path).update(status="failed", error=error)
        self.read(trial)

    def record(self) -> dict[str, Any]:
        """What run.json holds under `sweep`."""
        return {
            "format": FORMAT,
            "keys": self.keys,
            "loss_keys": self.loss_keys,
            "seeds": self.seeds,
            "seconds": self.seconds,
            "points": self.points,
            "added_controls": self.added_controls,
            "other_preprocessing": self.other_preprocessing,
        }

    def save(self, **fields: Any) -> None:
        self.folder.update(**fields, sweep=self.record())
