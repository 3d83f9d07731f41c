"""Our searcher, scheduler and stopper, and the rows of packed trials in Tune's results."""

from collections.abc import Callable, Sequence
from typing import Any

from ray import tune
from ray.tune.logger import LoggerCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.cluster.ray_internals import add_ended_trial, trial_beside


class NotStored:
    """Tune pickles its parts into the experiment, which must open without this process's state."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class QueueSearcher(NotStored, Searcher):
    def __init__(self, suggest: Callable[[str], Any]) -> None:
        super().__init__()
        self._next_config = suggest

    def suggest(self, trial_id: str) -> Any:
        return self._next_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class SweepStopper(NotStored, tune.Stopper):
    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._should_stop()


class PackScheduler(NotStored, FIFOScheduler):
    """Tune runs a pack as its first trial. This gives each of the others a trial of Tune's too."""

    def __init__(self, loggers: Sequence[LoggerCallback]) -> None:
        super().__init__()
        self._loggers = loggers
        self._trials: dict[str, Any] = {}

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._controller = tune_controller

    def start(self, first: Any, position: int, config: dict[str, Any]) -> None:
        trial = trial_beside(first, f"{first.trial_id}_{position}", config)
        self._trials[config["trial"]] = trial
        for logger in self._loggers:
            logger.log_trial_start(trial)

    def report(self, name: str, result: dict[str, Any]) -> None:
        trial = self._trials[name]
        result = result | {"trial_id": trial.trial_id, "config": trial.config}
        for logger in self._loggers:
            logger.log_trial_result(result["training_iteration"], trial, result)
        trial.update_last_result(result)

    def end(self, names: Sequence[str] | None = None) -> None:
        """Adds these trials to the experiment, or all that have started."""
        for name in list(self._trials) if names is None else names:
            if name in self._trials:
                trial = self._trials.pop(name)
                for logger in self._loggers:
                    logger.log_trial_end(trial)
                add_ended_trial(self._controller, trial)
