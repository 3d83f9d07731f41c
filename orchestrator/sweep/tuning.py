"""Runs the queue of trials with Ray Tune's Tuner.

Trials with the same resources run together, as one Tune experiment, and never more than fit: so
none can hold what another, which it waits for, needs. Tune's files are for Tune's own tools. A
resume reads the run folders instead.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from pyarrow.fs import LocalFileSystem
from ray import tune
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from analysis.io.errors import InputError
from analysis.io.run_folder import read_record
from analysis.sweep.stored import Trial
from members.data.loading import Data
from orchestrator.cluster.resources import live_nodes
from orchestrator.cluster.session import environment
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef, ship
from orchestrator.errors import DeviceFaultError, RunError
from orchestrator.interrupts import Interrupts
from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.asha import Rungs
from orchestrator.sweep.datasets import DatasetCache
from orchestrator.sweep.placement import Placement, freeing_workers
from orchestrator.sweep.progress import SweepProgress
from orchestrator.sweep.queue import TrialQueue
from orchestrator.sweep.state import ENDED, SweepState
from orchestrator.sweep.trainable import (
    METRIC,
    TIMEOUT,
    EnsembleTrainable,
    TrialRegistry,
    TrialSpec,
)
from orchestrator.training.defaults import resolve

TUNE_DIR = "tune"
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "60",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    # How long an interrupted trial may take over its checkpoint.
    "TUNE_FORCE_TRIAL_CLEANUP_S": "120",
    "RAY_AIR_NEW_OUTPUT": "0",
}
# An actor that only drives Ray Train's workers must leave them every core.
_DRIVER_BUNDLE = {"memory": float(1 << 20)}
_SECONDS_BETWEEN_SYNCS = 10.0


class _NotStored:
    """Tune pickles its parts into the experiment, which must open without this process's state."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class QueueSearcher(_NotStored, Searcher):
    def __init__(self, suggest: Callable[[str], Any]) -> None:
        super().__init__()
        self._next_config = suggest

    def suggest(self, trial_id: str) -> Any:
        return self._next_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class ResumableASHA(_NotStored, FIFOScheduler):
    """Asks a trial to end, since Tune's STOP would leave it no time to store its predictions."""

    def __init__(self, rungs: Rungs, registry: Any) -> None:
        super().__init__()
        self._rungs, self._registry = rungs, registry

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name, epoch, loss = trial.config["trial"], result["epoch"], result[METRIC]
        if result["at_rung"] and self._rungs.should_prune(name, epoch, loss):
            ray.get(self._registry.prune.remote(trial.trial_id), timeout=TIMEOUT)
        return self.CONTINUE


class SweepStopper(_NotStored, tune.Stopper):
    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._should_stop()


class SweepRunner(_NotStored, tune.Callback):
    """Gives Tune the trials that are ready, and records what they report."""

    def __init__(
        self,
        state: SweepState,
        queue: TrialQueue,
        placement: Placement,
        datasets: DatasetCache,
        progress: SweepProgress,
        interrupts: Interrupts,
        verbose: bool,
    ) -> None:
        self._state, self._queue, self._placement = state, queue, placement
        self._datasets, self._progress, self._interrupts = datasets, progress, interrupts
        self._verbose, self._space = verbose, state.space
        self._cluster = self._space.config_at(self._space.extremes[0]).cluster
        self._node = ray.get_runtime_context().get_node_id()
        self._rungs, self._code = Rungs(state), CodeSnapshot()
        self._data_refs: dict[int, SharedRef[Data]] = {}
        self._deaths: Counter[Trial] = Counter()
        # Both by Tune's trial id. A pending trial is an active one that has no actor yet.
        self._active: dict[str, Trial] = {}
        self._pending: dict[str, TrialSpec] = {}

    def run(self) -> None:
        here = NodeAffinitySchedulingStrategy(self._node, soft=False)
        self._registry = TrialRegistry.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
        try:
            while ready := self._queue.ready():
                self._interrupts.raise_if_received()
                self._resources = self._placement.resources(ready[0].settings)
                self._slots = self._placement.slots(self._resources, live_nodes())
                self._reported_at = self._synced_at = time.monotonic()
                self._has_orphans = False
                self._progress.announce(self._resources, self._slots)
                with freeing_workers(self._resources):
                    self._fit()
        finally:
            ray.kill(self._registry)

    def _fit(self) -> None:
        settings = _TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(max(16, self._slots))}
        if not self._verbose:
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        try:
            with environment(settings):
                self._tuner().fit()
        finally:
            for trial_id in list(self._active):
                self._release(trial_id)
            self._state.save()

    def _tuner(self) -> tune.Tuner:
        bundle = self._resources.needs if self._resources.workers == 1 else _DRIVER_BUNDLE
        trainable = tune.with_parameters(EnsembleTrainable, registry=self._registry)
        storage, sweep_id = self._state.path / TUNE_DIR, self._state.folder.record()["id"]
        asha = self._space.sweep.asha
        return tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([bundle])),
            tune_config=tune.TuneConfig(
                metric=METRIC,
                mode="min",
                search_alg=QueueSearcher(self._next_config),
                scheduler=ResumableASHA(self._rungs, self._registry) if asha else None,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["trial"],
                trial_dirname_creator=lambda trial: f"{trial.config['trial']}_{trial.trial_id}",
            ),
            run_config=tune.RunConfig(
                # With the id, sweeps that share a Ray do not share Tune's staging folder.
                name=f"{len(list(storage.glob('*'))):03d}-{sweep_id[:8]}",
                storage_path=str(storage),
                storage_filesystem=LocalFileSystem(),
                stop=SweepStopper(self._should_stop),
                callbacks=[self, JsonLoggerCallback(), CSVLoggerCallback()],
                # Tune's checkpoints need a shared disk; ours travel with the run folder.
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )

    def _next_config(self, trial_id: str) -> Any:
        """The searcher's answer: a trial's config, None to be asked again, or FINISHED."""
        while len(self._active) < self._slots:
            resources_of = self._placement.resources
            fitting = (
                t for t in self._queue.ready() if resources_of(t.settings) == self._resources
            )
            if (trial := next(fitting, None)) is None:
                break
            if (spec := self._start(trial)) is not None:
                self._active[trial_id], self._pending[trial_id] = trial, spec
                self._progress.running[trial] = 0
                return {"trial": trial.name, **trial.settings, "seed": trial.seed}
        return None if self._active else Searcher.FINISHED

    def _should_stop(self) -> bool:
        if self._interrupts.received is not None:
            self._progress.note("Saving the running trials.")
            return True
        if any(map(self._queue.is_overdue, self._active.values())):
            self._progress.note("The time budget is spent.")
            return True
        # What a dead trial's workers hold can be told from others' only once all have left.
        return self._has_orphans

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        spec = ray.put(self._pending.pop(trial.trial_id))
        ray.get(self._registry.add.remote(trial.trial_id, [spec]), timeout=TIMEOUT)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        ours, self._reported_at = self._active[trial.trial_id], time.monotonic()
        self._progress.running[ours] = result["progress"]
        for warning in result["warnings"]:
            self._progress.warn(f"{ours.name}: {warning}")
        if result["done"]:
            self._release(trial.trial_id)
        elif result["epoch"]:
            ours.epochs, ours.loss = result["epoch"], result[METRIC]

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        ours = self._active[trial.trial_id]
        record = read_record(ours.path)
        # A device fault spoils the process, and the trial may well go on in another.
        if str(record.get("error")).startswith(DeviceFaultError.__name__):
            RunFolder(ours.path).update(status="interrupted", error=None)
            record["status"] = "interrupted"
        if record["status"] not in ENDED:
            self._deaths[ours] += 1
            self._has_orphans = self._resources.workers > 1
            deaths, cause = self._deaths[ours], _cause(trial.get_error())
            if deaths > self._cluster.restarts:
                self._state.fail(
                    ours, f"Its process died {deaths} times (cluster.restarts): {cause}"
                )
            else:
                self._progress.warn(f"{ours.name} died, and restarts from its checkpoint: {cause}")
        self._release(trial.trial_id)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        self._progress.refresh()
        now, patience = time.monotonic(), max(self._cluster.wait, TIMEOUT)
        if now - self._reported_at > patience and self._pending.keys() == self._active.keys():
            raise RunError(
                f"No resources for a trial of {self._resources} became free within "
                f"{patience:g} s. Raise cluster.wait, and pass --resume."
            )
        if now - self._synced_at > _SECONDS_BETWEEN_SYNCS:
            self._slots = self._placement.slots(self._resources, live_nodes())
            self._state.save()
            # Files change under the upload; what it misses, a later one brings.
            with suppress(RunError, OSError):
                self._state.folder.publish()
            self._synced_at = time.monotonic()

    def _start(self, trial: Trial) -> TrialSpec | None:
        """Starts the trial's run folder, and ships its data and code. None if that fails."""
        config = self._resources.applied(self._space.config_at(trial.settings, trial.seed))
        try:
            data = self._datasets.data(config)
            config = resolve(config, data)
            if self._code.add(config):
                self._code_ref = ship(self._code)
        except (InputError, OSError) as error:
            self._state.start(trial, config, fingerprint="")
            self._state.fail(trial, f"{type(error).__name__}: {error}")
            self._progress.ended(trial)
            return None
        if id(data) not in self._data_refs:
            self._data_refs[id(data)] = ship(data)
        self._state.start(trial, config, data.fingerprint)
        rungs = [epoch for epoch in self._rungs.losses if epoch < config.train.epochs]
        return TrialSpec(
            config,
            trial.path,
            self._node,
            self._data_refs[id(data)],
            self._code_ref,
            rungs if self._queue.may_prune(trial) else [],
            self._state.loss_keys,
            self._verbose,
        )

    def _release(self, trial_id: str) -> None:
        """Frees the trial's slot, and reads from its folder how it ended."""
        trial = self._active.pop(trial_id)
        self._pending.pop(trial_id, None)
        del self._progress.running[trial]
        self._state.read(trial)
        if trial.status != "waiting":
            self._progress.ended(trial)


def _cause(error: object) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    ours = [line for line in lines if line.startswith(f"{RunError.__module__}.RunError: ")]
    return ours[-1].partition(": ")[2] if ours else "it was killed, perhaps for lack of memory."
