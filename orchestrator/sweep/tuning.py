"""Runs the agenda on Ray Tune.

Trials of one shape run together, and never more than fit: so none can hold what another, which
it waits for, needs. Tune's own saved state is not used, since the sweep's folder holds it all.
"""

import logging
import tempfile
import time
from contextlib import suppress
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from analysis.io.errors import InputError
from orchestrator.cluster.resources import live_nodes
from orchestrator.cluster.session import environment
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef, ship
from orchestrator.errors import RunError
from orchestrator.interrupts import Interrupts
from orchestrator.sweep.datasets import DatasetCache
from orchestrator.sweep.halving import Halving
from orchestrator.sweep.placement import Placement, Shape, freeing_workers
from orchestrator.sweep.progress import SweepProgress
from orchestrator.sweep.queue import TrialQueue
from orchestrator.sweep.state import ENDED, SweepState, Trial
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
        ledger: SweepState,
        agenda: TrialQueue,
        placement: Placement,
        supplies: DatasetCache,
        board: SweepProgress,
        interrupts: Interrupts,
        verbose: bool,
    ) -> None:
        self._ledger, self._agenda, self._placement = ledger, agenda, placement
        self._supplies, self._board, self._interrupts = supplies, board, interrupts
        self._verbose, self._space = verbose, ledger.space
        self._cluster = self._space.config_at(self._space.extremes[0]).cluster
        self._halving = Halving(ledger) if self._space.sweep.asha else None
        self._luggage = CodeSnapshot()
        self._parcels: dict[object, SharedRef] = {}
        self._orders: dict[str, TrialSpec] = {}
        self._active: dict[str, Trial] = {}

    def run(self) -> None:
        while ready := self._agenda.ready():
            self._interrupts.raise_if_received()
            self._shape = self._placement.shape(ready[0].settings)
            self._slots = self._placement.slots(self._shape, live_nodes())
            self._heard_at = self._chores_at = time.monotonic()
            self._board.announce(self._shape, self._slots)
            self._orphaned = False
            try:
                with freeing_workers(self._shape), suppress(_Halt):
                    self._tune(self._shape)
            finally:
                for trial_id in list(self._active):
                    self._book(trial_id)
                self._ledger.save()

    def _tune(self, shape: Shape) -> None:
        settings = _TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(max(16, self._slots))}
        bundle = shape.needs if shape.workers == 1 else _STEERING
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
            shapes = ((t, self._placement.shape(t.settings)) for t in self._agenda.ready())
            trial = next((t for t, shape in shapes if shape == self._shape), None)
            if trial is None:
                break
            if (order := self._order(trial)) is not None:
                trial.status, trial.progress = "running", 0
                self._active[trial_id], self._orders[trial_id] = trial, order
                return {"trial": trial.name}
        return None if self._active else Searcher.FINISHED

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        trial.temporary_state.ray_actor.begin.remote(self._orders.pop(trial.trial_id))

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        ours, self._heard_at = self._active[trial.trial_id], time.monotonic()
        ours.epoch, ours.loss = result.get("epoch", ours.epoch), result.get("loss", ours.loss)
        ours.progress = result.get("progress", 0)
        for warning in result["warnings"]:
            self._board.warn(f"{ours.name}: {warning}")
        judged = result["at_rung"] and self._halving
        if judged and judged.trails(ours, result["epoch"], result["loss"]):
            # Tune's own stop would give the trial no time to store its predictions.
            trial.temporary_state.ray_actor.prune.remote()
        if result["done"]:
            self._book(trial.trial_id)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        ours = self._active[trial.trial_id]
        if ours.folder.record()["status"] not in ENDED:
            ours.deaths += 1
            self._orphaned = self._shape.workers > 1
            cause = _cause(trial.get_error())
            if ours.deaths > self._cluster.restarts:
                ours.fail(f"Its process died {ours.deaths} times (cluster.restarts): {cause}")
            else:
                self._board.warn(f"{ours.name} died, and restarts from its checkpoint: {cause}")
        self._book(trial.trial_id)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        self._board.refresh()
        if self._interrupts.received is not None:
            self._board.note("Saving the running trials.")
            raise _Halt
        if any(map(self._agenda.is_overdue, self._active.values())):
            self._board.note("The time budget is spent.")
            raise _Halt
        if self._orphaned:  # Its workers' resources are told from others' only once all have left.
            raise _Halt
        now, patience = time.monotonic(), max(self._cluster.wait, _START_SECONDS)
        if now - self._heard_at > patience and self._orders.keys() == self._active.keys():
            raise RunError(
                f"No room for a trial of {self._shape} became free within {patience:g} s. "
                "Raise cluster.wait, and pass --resume."
            )
        if now - self._chores_at > _SECONDS_BETWEEN_CHORES:
            self._slots = self._placement.slots(self._shape, live_nodes())
            self._ledger.save()
            # Files change under the upload; what it misses, a later one brings.
            with suppress(RunError, OSError):
                self._ledger.folder.publish()
            self._chores_at = time.monotonic()

    def _order(self, trial: Trial) -> TrialSpec | None:
        """None if the trial fails here already."""
        config = self._shape.applied(self._space.config_at(trial.settings, trial.seed))
        try:
            data = self._supplies.data(config)
            config = resolve(config, data)
            if self._luggage.add(config):
                self._parcels["luggage"] = ship(self._luggage)
        except (InputError, OSError) as error:
            trial.open(config, "", self._space.keys)
            trial.fail(f"{type(error).__name__}: {error}")
            self._board.ended(trial)
            return None
        if id(data) not in self._parcels:
            self._parcels[id(data)] = ship(data)
        trial.open(config, data.fingerprint, self._space.keys)
        rungs = self._halving.rungs if self._halving and self._agenda.may_stop(trial) else []
        return TrialSpec(
            config,
            trial.folder.path,
            ray.get_runtime_context().get_node_id(),
            self._parcels[id(data)],
            self._parcels["luggage"],
            [epoch for epoch in rungs if epoch < config.train.epochs],
            self._verbose,
        )

    def _book(self, trial_id: str) -> None:
        trial = self._active.pop(trial_id)
        self._orders.pop(trial_id, None)
        trial.read()
        if trial.status != "waiting":
            self._board.ended(trial)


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
