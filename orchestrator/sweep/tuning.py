"""Runs the queue of trials with Ray Tune's Tuner.

Tune runs a pack, of one trial or more, as one of its own trials.
Packs with the same resources run together, as one Tune experiment, and never more than fit: so
none can hold what another, which it waits for, needs. Tune's files are for Tune's own tools. A
resume reads the run folders instead.
"""

import logging
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import ray
from pyarrow.fs import LocalFileSystem
from ray import tune
from ray.exceptions import RayActorError
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback
from ray.tune.search import Searcher

from analysis.io.errors import InputError
from analysis.io.run_folder import read_record
from analysis.sweep.stored import Trial
from members.data.loading import Data
from orchestrator.cluster.ray_internals import actor_of
from orchestrator.cluster.resources import live_nodes
from orchestrator.cluster.session import environment
from orchestrator.cluster.shipping import CodeSnapshot, SharedRef, ship
from orchestrator.errors import DeviceFaultError, DivergedError, RunError
from orchestrator.interrupts import Interrupts
from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.asha import Rungs
from orchestrator.sweep.datasets import DatasetCache
from orchestrator.sweep.packing import Packer
from orchestrator.sweep.placement import Placement, freeing_workers
from orchestrator.sweep.progress import SweepProgress
from orchestrator.sweep.queue import TrialQueue
from orchestrator.sweep.reporter import METRIC
from orchestrator.sweep.state import ENDED, SweepState
from orchestrator.sweep.trainable import TIMEOUT, EnsembleTrainable, PackSpec, Reports, TrialSpec
from orchestrator.sweep.tune_parts import NotStored, PackScheduler, QueueSearcher, SweepStopper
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


class SweepRunner(NotStored, tune.Callback):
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
        self._packer = Packer(self._space, placement, datasets)
        self._planned: list[list[Trial]] = []
        self._pack_limits: dict[Trial, int] = {}
        self._is_packed: dict[Trial, bool] = {}
        # Both by Tune's trial id. A pending pack is an active one that has no actor yet.
        self._active: dict[str, list[Trial]] = {}
        self._pending: dict[str, PackSpec] = {}

    def run(self) -> None:
        while ready := self._queue.ready():
            self._interrupts.raise_if_received()
            self._resources = self._placement.resources(ready[0].settings)
            self._count_slots()
            self._reported_at = self._synced_at = time.monotonic()
            self._has_orphans, self._planned = False, []
            self._progress.announce(self._resources, self._slots)
            with freeing_workers(self._resources):
                self._fit()

    def _count_slots(self) -> None:
        self._slots = self._queue.slots = self._placement.slots(self._resources, live_nodes())

    def _fit(self) -> None:
        settings = _TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(max(16, self._slots))}
        if not self._verbose:
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        try:
            with environment(settings):
                self._tuner().fit()
        finally:
            for trial_id in list(self._active):
                self._release_pack(trial_id)
            self._state.save()

    def _tuner(self) -> tune.Tuner:
        bundle = self._resources.needs if self._resources.workers == 1 else _DRIVER_BUNDLE
        storage, sweep_id = self._state.path / TUNE_DIR, self._state.folder.record()["id"]
        loggers = [JsonLoggerCallback(), CSVLoggerCallback()]
        self._scheduler = PackScheduler(loggers)
        return tune.Tuner(
            tune.with_resources(EnsembleTrainable, tune.PlacementGroupFactory([bundle])),
            tune_config=tune.TuneConfig(
                metric=METRIC,
                mode="min",
                search_alg=QueueSearcher(self._next_config),
                scheduler=self._scheduler,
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
                callbacks=[self, *loggers],
                # Tune's checkpoints need a shared disk; ours travel with the run folder.
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )

    def _next_config(self, trial_id: str) -> Any:
        """The searcher's answer: a pack's config, None to be asked again, or FINISHED."""
        while len(self._active) < self._slots and (pack := self._next_pack()):
            specs = {trial: self._start(trial) for trial in pack}
            started = {trial: spec for trial, spec in specs.items() if spec is not None}
            if started:
                pack = self._active[trial_id] = list(started)
                self._pending[trial_id] = self._pack_spec(list(started.values()))
                self._progress.running |= dict.fromkeys(pack, 0)
                self._is_packed |= dict.fromkeys(pack, len(pack) > 1)
                self._progress.packed(pack)
                return _tune_config(pack[0])
        return None if self._active else Searcher.FINISHED

    def _next_pack(self) -> list[Trial]:
        resources_of = self._placement.resources
        ready = [t for t in self._queue.ready() if resources_of(t.settings) == self._resources]
        # Alone, trials start in the queue's own order, which puts a point's further seeds first.
        may_start = set(ready)
        self._planned = [p for p in self._planned if may_start.issuperset(p)]
        if ready and (not self._planned or self._space.sweep.pack == 1):
            trials = self._queue.next_to_pack(ready)
            self._planned = self._packer.plan(trials, self._slots, self._pack_limits)
        return self._planned.pop(0) if self._planned else []

    def _should_stop(self) -> bool:
        stops = self._has_orphans  # What a dead trial's workers hold shows only once all have left.
        if self._interrupts.received is not None:
            self._progress.note("Saving the running trials.")
            stops = True
        elif any(map(self._queue.is_overdue, self._progress.running)):
            self._progress.note("The time budget is spent.")
            stops = True
        if stops:
            self._scheduler.end()
        return stops

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        actor_of(trial).assign.remote(self._pending.pop(trial.trial_id))
        for position, ours in enumerate(self._active[trial.trial_id]):
            self._state.start_clock(ours)
            if position:
                self._scheduler.start(trial, position, _tune_config(ours))

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        self._reported_at = time.monotonic()
        pack, actor = self._active[trial.trial_id], actor_of(trial)
        first = trial.config["trial"]
        reports: Reports = {first: result}
        if [ours.name for ours in pack] != [first]:
            reports = {}
            with suppress(RayActorError):  # Tune's next call finds it dead too.
                reports = ray.get(actor.reports.remote(), timeout=TIMEOUT)
        for ours in [ours for ours in pack if ours.name in reports]:
            if ours.name != first:
                self._scheduler.report(ours.name, result | reports[ours.name])
            self._record(ours, reports[ours.name], pack)
        at_rung = {name: report for name, report in reports.items() if report["at_rung"]}
        if at_rung:
            # Not Tune's STOP, which would leave a trial no time to store its predictions.
            prunes = self._rungs.should_prune
            actor.decide.remote([n for n, r in at_rung.items() if prunes(n, r["epoch"], r[METRIC])])
        if result["done"]:
            self._release_pack(trial.trial_id)

    def _record(self, trial: Trial, report: dict[str, Any], pack: list[Trial]) -> None:
        self._progress.running[trial] = report["progress"]
        for warning in report["warnings"]:
            self._progress.warn(f"{trial.name}: {warning}")
        if report["done"]:
            pack.remove(trial)
            self._release(trial)
        elif report["epoch"]:
            trial.epochs, trial.loss = report["epoch"], report[METRIC]

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        pack, cause = self._active[trial.trial_id], _cause(trial.get_error())
        if pack and self._is_packed[pack[0]]:
            self._after_pack_error(pack, cause)
        elif pack:
            self._after_trial_error(pack[0], cause)
        self._release_pack(trial.trial_id)

    def _after_pack_error(self, pack: list[Trial], cause: str) -> None:
        """Any of them may be the cause, or their number. So only a trial that is alone fails."""
        for trial in pack:
            record = read_record(trial.path)
            self._pack_limits[trial] = max(1, len(pack) // 2)
            error = str(record.get("error"))
            if record["status"] == "failed" and not error.startswith(DivergedError.__name__):
                RunFolder(trial.path).update(status="interrupted", error=None)
                self._pack_limits[trial] = 1
        self._progress.warn(f"A stack of trials died, and goes on in smaller ones: {cause}")

    def _after_trial_error(self, trial: Trial, cause: str) -> None:
        record = read_record(trial.path)
        # A device fault spoils the process, and the trial may well go on in another.
        if str(record.get("error")).startswith(DeviceFaultError.__name__):
            RunFolder(trial.path).update(status="interrupted", error=None)
            record["status"] = "interrupted"
        if record["status"] in ENDED:
            return
        self._deaths[trial] += 1
        self._has_orphans = self._resources.workers > 1
        deaths = self._deaths[trial]
        if deaths > self._cluster.restarts:
            self._state.fail(trial, f"Its process died {deaths} times (cluster.restarts): {cause}")
        else:
            self._progress.warn(f"{trial.name} died, and restarts from its checkpoint: {cause}")

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        self._progress.refresh()
        now, patience = time.monotonic(), max(self._cluster.wait, TIMEOUT)
        if now - self._reported_at > patience and self._pending.keys() == self._active.keys():
            raise RunError(
                f"No resources for a trial of {self._resources} became free within "
                f"{patience:g} s. Raise cluster.wait, and pass --resume."
            )
        if now - self._synced_at > _SECONDS_BETWEEN_SYNCS:
            self._count_slots()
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
        rungs = rungs if self._queue.may_prune(trial) else []
        self._data_ref = self._data_refs[id(data)]
        return TrialSpec(trial.name, config, trial.path, rungs)

    def _pack_spec(self, trials: list[TrialSpec]) -> PackSpec:
        """For the trials that were started last, which share their data."""
        return PackSpec(
            trials,
            driver_node=self._node,
            data=self._data_ref,
            code=self._code_ref,
            loss_keys=self._state.loss_keys,
            verbose=self._verbose,
        )

    def _release_pack(self, trial_id: str) -> None:
        """Frees the pack's slot."""
        self._pending.pop(trial_id, None)
        for trial in self._active.pop(trial_id):
            self._release(trial)

    def _release(self, trial: Trial) -> None:
        """Reads from its folder how the trial ended."""
        self._scheduler.end([trial.name])
        del self._progress.running[trial]
        self._state.read(trial)
        if trial.status != "waiting":
            self._progress.ended(trial)


def _tune_config(trial: Trial) -> dict[str, Any]:
    return {"trial": trial.name, **trial.settings, "seed": trial.seed}


def _cause(error: object) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    ours = [line for line in lines if line.startswith(f"{RunError.__module__}.RunError: ")]
    return ours[-1].partition(": ")[2] if ours else "it was killed, perhaps for lack of memory."
