"""Runs the queue on Ray Tune.

Trials of one resources run together, and never more than fit: so none can hold what another, which
it waits for, needs. Tune's own saved state is not used, since the sweep's folder holds it all.
"""

import logging
import tempfile
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from analysis.io.errors import InputError
from analysis.io.run_folder import read_record
from analysis.sweep.stored import Trial
from orchestrator.cluster.resources import live_nodes
from orchestrator.cluster.session import environment
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef, ship
from orchestrator.errors import RunError
from orchestrator.interrupts import Interrupts
from orchestrator.sweep.datasets import DatasetCache
from orchestrator.sweep.halving import Halving
from orchestrator.sweep.placement import Placement, TrialResources, freeing_workers
from orchestrator.sweep.progress import SweepProgress
from orchestrator.sweep.queue import TrialQueue
from orchestrator.sweep.state import ENDED, SweepState
from orchestrator.sweep.trainable import TrialActor, TrialSpec
from orchestrator.training.spec import resolve

_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    # How long an interrupted trial may take over its checkpoint.
    "TUNE_FORCE_TRIAL_CLEANUP_S": "120",
    "RAY_AIR_NEW_OUTPUT": "0",
}
# An actor that only steers Ray Train's workers must leave them every core.
_STEERING = {"memory": float(1 << 20)}
_START_SECONDS = 180.0
_SECONDS_BETWEEN_CHORES = 10.0


class _Halt(Exception):
    """Ends Tune's loop, which then stops its actors and frees what they hold."""


class Dispatcher(tune.Callback):
    """Hands trials to Tune's actors, and books what they report."""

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
        self._halving = Halving(state) if self._space.sweep.asha else None
        self._luggage = CodeSnapshot()
        self._parcels: dict[object, SharedRef] = {}
        self._orders: dict[str, TrialSpec] = {}
        self._deaths: Counter[Trial] = Counter()
        self._active: dict[str, Trial] = {}

    def run(self) -> None:
        while ready := self._queue.ready():
            self._interrupts.raise_if_received()
            self._resources = self._placement.resources(ready[0].settings)
            self._slots = self._placement.slots(self._resources, live_nodes())
            self._heard_at = self._chores_at = time.monotonic()
            self._progress.announce(self._resources, self._slots)
            self._orphaned = False
            try:
                with freeing_workers(self._resources), suppress(_Halt):
                    self._tune(self._resources)
            finally:
                for trial_id in list(self._active):
                    self._book(trial_id)
                self._state.save()

    def _tune(self, resources: TrialResources) -> None:
        settings = _TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(max(16, self._slots))}
        bundle = resources.needs if resources.workers == 1 else _STEERING
        if not self._verbose:
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        with environment(settings), tempfile.TemporaryDirectory() as storage:
            tune.run(
                TrialActor,
                name="ensemblage",
                storage_path=storage,
                search_alg=_Queue(self),
                num_samples=-1,
                resources_per_trial=tune.PlacementGroupFactory([bundle]),
                callbacks=[self],
                reuse_actors=True,
                raise_on_failed_trial=False,
                verbose=0,
            )

    def next_trial(self, trial_id: str) -> Any:
        """A searcher's answer: a trial, None to be asked again, or FINISHED."""
        while len(self._active) < self._slots:
            kinds = ((t, self._placement.resources(t.settings)) for t in self._queue.ready())
            trial = next((t for t, resources in kinds if resources == self._resources), None)
            if trial is None:
                break
            if (order := self._order(trial)) is not None:
                self._progress.running[trial] = 0
                self._active[trial_id], self._orders[trial_id] = trial, order
                return {"trial": trial.name}
        return None if self._active else Searcher.FINISHED

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        trial.temporary_state.ray_actor.begin.remote(self._orders.pop(trial.trial_id))

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        ours, self._heard_at = self._active[trial.trial_id], time.monotonic()
        ours.epochs, ours.loss = result.get("epoch", ours.epochs), result.get("loss", ours.loss)
        self._progress.running[ours] = result.get("progress", 0)
        for warning in result["warnings"]:
            self._progress.warn(f"{ours.name}: {warning}")
        judged = result["at_rung"] and self._halving
        if judged and judged.trails(ours, result["epoch"], result["loss"]):
            # Tune's own stop would give the trial no time to store its predictions.
            trial.temporary_state.ray_actor.prune.remote()
        if result["done"]:
            self._book(trial.trial_id)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        ours = self._active[trial.trial_id]
        if read_record(ours.path)["status"] not in ENDED:
            self._deaths[ours] += 1
            self._orphaned = self._resources.workers > 1
            cause = _cause(trial.get_error())
            if self._deaths[ours] > self._cluster.restarts:
                self._state.fail(
                    ours, f"Its process died {self._deaths[ours]} times (cluster.restarts): {cause}"
                )
            else:
                self._progress.warn(f"{ours.name} died, and restarts from its checkpoint: {cause}")
        self._book(trial.trial_id)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        self._progress.refresh()
        if self._interrupts.received is not None:
            self._progress.note("Saving the running trials.")
            raise _Halt
        if any(map(self._queue.is_overdue, self._active.values())):
            self._progress.note("The time budget is spent.")
            raise _Halt
        if self._orphaned:  # Its workers' resources are told from others' only once all have left.
            raise _Halt
        now, patience = time.monotonic(), max(self._cluster.wait, _START_SECONDS)
        if now - self._heard_at > patience and self._orders.keys() == self._active.keys():
            raise RunError(
                f"No room for a trial of {self._resources} became free within {patience:g} s. "
                "Raise cluster.wait, and pass --resume."
            )
        if now - self._chores_at > _SECONDS_BETWEEN_CHORES:
            self._slots = self._placement.slots(self._resources, live_nodes())
            self._state.save()
            # Files change under the upload; what it misses, a later one brings.
            with suppress(RunError, OSError):
                self._state.folder.publish()
            self._chores_at = time.monotonic()

    def _order(self, trial: Trial) -> TrialSpec | None:
        """None if the trial fails here already."""
        config = self._resources.applied(self._space.config_at(trial.settings, trial.seed))
        try:
            data = self._datasets.data(config)
            config = resolve(config, data)
            if self._luggage.add(config):
                self._parcels["luggage"] = ship(self._luggage)
        except (InputError, OSError) as error:
            self._state.start(trial, config, "")
            self._state.fail(trial, f"{type(error).__name__}: {error}")
            self._progress.ended(trial)
            return None
        if id(data) not in self._parcels:
            self._parcels[id(data)] = ship(data)
        self._state.start(trial, config, data.fingerprint)
        rungs = self._halving.rungs if self._halving and self._queue.may_prune(trial) else []
        return TrialSpec(
            config,
            trial.path,
            ray.get_runtime_context().get_node_id(),
            self._parcels[id(data)],
            self._parcels["luggage"],
            [epoch for epoch in rungs if epoch < config.train.epochs],
            self._verbose,
        )

    def _book(self, trial_id: str) -> None:
        trial = self._active.pop(trial_id)
        self._orders.pop(trial_id, None)
        del self._progress.running[trial]
        self._state.read(trial)
        if trial.status != "waiting":
            self._progress.ended(trial)


class _Queue(Searcher):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def suggest(self, trial_id: str) -> Any:
        return self._dispatcher.next_trial(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


def _cause(error: object) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    told = [line for line in lines if line.startswith("orchestrator.errors.RunError: ")]
    return told[-1].partition(": ")[2] if told else "it was killed, perhaps for lack of memory."
