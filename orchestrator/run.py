"""One run from start to end: its folder, its restarts and its final status."""

import errno
import os
import socket
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError
from analysis.io.run_folder import CONFIG_FILE
from members.data.loading import Data
from orchestrator.cluster.resources import check_this_machine
from orchestrator.cluster.session import is_embedded, ray_session
from orchestrator.config.files import load_config
from orchestrator.config.resuming import check_continues, with_stored_choices
from orchestrator.config.schema import Config
from orchestrator.errors import RunError, WorkerLostError
from orchestrator.interrupts import Interrupts
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import RunFolder
from orchestrator.training.checkpoint_writer import CheckpointWriter
from orchestrator.training.devices import local_device
from orchestrator.training.export import check_saved_model, export
from orchestrator.training.pack import Pack
from orchestrator.training.pinned import check_pins, pins_of
from orchestrator.training.planner import TimeLimit
from orchestrator.training.refit import FirstFit
from orchestrator.training.spec import make_spec
from orchestrator.training.state import overfitting_advice
from orchestrator.training.trainer import Ready, Trainer, WorkersAvailable
from orchestrator.training.trees import (
    FitJobs,
    FittedTrees,
    check_trees,
    fit_here,
    fit_trees,
    join_trees,
)
from orchestrator.training.worker_group import WorkerGroup, local_workers

Event = Ready | dict[str, Any]
StartWorkers = Callable[[bool], AbstractContextManager[WorkerGroup]]
"""Starts the workers, given whether an earlier one was lost."""


class Run:
    """Checks everything and fills in the folder when made; trains as `epochs` is iterated.

    A folder that already holds a run is continued. `conclude` is given the folder once the
    predictions are in it, and before the run counts as finished. With a `pack`, it trains in one
    stack with other runs, whose owner iterates `events`. With a `first_fit`, it is a refit.

    Attributes:
        limit: For the trees, the steps and the predictions; by default all of `train.time_limit`.
    """

    def __init__(
        self,
        config: Config,
        data: Data,
        folder: RunFolder,
        reporter: Reporter,
        verbose: bool = False,
        conclude: Callable[[Path], object] = lambda _: None,
        pack: Pack | None = None,
        first_fit: FirstFit | None = None,
    ) -> None:
        self._data, self._folder, self._reporter, self._verbose = data, folder, reporter, verbose
        self._pruned, self._conclude, self._pack = False, conclude, pack
        self._first_fit, seconds = first_fit, config.train.time_limit
        self.limit = None if seconds is None else TimeLimit(seconds, time.monotonic() + seconds)
        record = folder.record()
        stored = load_config(folder.path / CONFIG_FILE) if record else None
        self._spec, self.config = make_spec(
            with_stored_choices(config, stored) if stored else config,
            data,
            embedded_ray=bool(config.cluster.workers) and is_embedded(config.cluster),
        )
        if stored is not None:
            check_continues(self.config, stored, record["fingerprint"] == data.fingerprint)
        self.is_trained = record.get("status") in ("finished", "stopped")
        if self.is_trained:
            return
        if first_fit is None:
            check_trees(self.config, data)
        pins = pins_of(self.config, data)
        doubts = check_pins(pins, record.get("pinned")) if stored is not None else []
        for doubt in doubts:
            reporter.warn(doubt)
        if self.config.cluster.workers:
            check_this_machine(self.config.cluster)
        else:
            local_device(self.config.cluster)
        with self._explaining_full_disk():
            driver = {"node": socket.gethostname(), "pid": os.getpid()}
            folder.start(
                self.config,
                data.fingerprint,
                warnings=data.warnings + doubts,
                pinned=pins,
                options=record.get("options", data.options),
                driver=driver,
            )

    def prune(self) -> None:
        """Makes `epochs` write its outputs and end as "stopped", instead of training on."""
        self._pruned = True

    def epochs(self, interrupts: Interrupts | None = None) -> Generator[dict[str, Any], None, None]:
        """Yields each epoch's losses once, then writes the model and its predictions."""
        with closing(self.events(interrupts)) as events:
            for event in events:
                if not isinstance(event, Ready):
                    yield event

    def events(self, interrupts: Interrupts | None = None) -> Generator[Event, None, None]:
        """As `epochs`, and also yields whenever the workers are about to train."""
        if self.is_trained:
            return
        interrupts = interrupts or Interrupts()
        with self._folder.recording_end(), self._explaining_full_disk():
            with self._worker_groups() as start:
                trees = self._fit_trees()
                yield from self._attempts(start, interrupts)
            weights = None if self._first_fit is None else self._first_fit.weights
            join_trees(trees, self.config.ensemble.fold_count, self._folder.path, weights)
            self._conclude(self._folder.path)
            self._folder.update(status="stopped" if self._pruned else "finished")
            self.is_trained = True
        if refusal := self._folder.undeleted():
            self._reporter.warn(f"{refusal} Old checkpoints stay there, and do no harm.")

    @contextmanager
    def _worker_groups(self) -> Iterator[StartWorkers]:
        cluster, pack = self.config.cluster, self._pack
        if pack is not None:
            yield lambda _: pack.workers(self._spec)
            return
        if not cluster.workers:
            yield lambda _: local_workers(self._spec, cluster)
            return
        with ray_session(cluster, self._verbose):
            # Only now, since Ray reads the session's variables on import.
            from orchestrator.cluster.worker_group import ray_workers

            yield ray_workers(self._spec, cluster, self._reporter)

    def _fit_trees(self) -> list[FittedTrees]:
        fit_jobs: FitJobs = fit_here
        if self.config.cluster.workers:
            from orchestrator.cluster.tree_tasks import fit_on_ray

            fit_jobs = partial(fit_on_ray, self.config.cluster)
        folder, reporter = self._folder.path, self._reporter
        seconds = rounds = None
        began = time.monotonic()
        if self._first_fit is not None:
            rounds = self._first_fit.tree_rounds
        elif self.limit is not None:
            seconds = self.limit.for_trees()
        trees = fit_trees(
            self._spec, self.config, self._data, folder, reporter, fit_jobs, seconds, rounds
        )
        if self.limit is not None:
            self.limit = self.limit.after_trees(time.monotonic() - began)
        if trees:
            self._folder.update(tree_rounds=[each.rounds for each in trees])
        return trees

    def _attempts(self, start: StartWorkers, interrupts: Interrupts) -> Iterator[Event]:
        failures, yielded, restarts = 0, 0, 0
        saving, folder, reporter = self.config.checkpoint, self._folder, self._reporter
        while True:
            trainer = None
            try:
                with (
                    CheckpointWriter(folder, saving.keep, reporter.warn) as writer,
                    start(restarts > 0) as workers,
                ):
                    folder.update(workers=workers.places, server=workers.server, restarts=restarts)
                    trainer = Trainer(
                        self._spec, workers, folder, writer, saving.every, reporter, self.limit
                    )
                    stopped_here = self._pruned and len(trainer.state.history) == yielded
                    with self._reporter.training(), interrupts.deferred():
                        for event in () if stopped_here else trainer.epochs(interrupts):
                            if isinstance(event, Ready):
                                yield event
                                continue
                            if event["epoch"] > yielded:
                                yielded = event["epoch"]
                                yield event
                            if self._pruned and event["epoch"] == yielded:
                                break
                        trainer.checkpoint()
                    self._export(trainer)
                return
            except WorkersAvailable:
                restarts += 1
                reporter.note("There is room for more workers again. Restarting with them.")
            except WorkerLostError as error:
                interrupts.raise_if_received()
                if not self.config.cluster.workers:  # This process cannot use its device again.
                    raise type(error)(f"{error} Pass --resume to go on.") from None
                failures = (
                    1 if trainer and trainer.saved_step > trainer.first_step else failures + 1
                )
                if failures > self.config.cluster.restarts:
                    raise RunError(f"{error} No restarts are left (cluster.restarts).") from None
                restarts += 1
                self._reporter.warn(f"{error} Restarting from the last checkpoint.")

    def _export(self, trainer: Trainer) -> None:
        state, sampler = trainer.state, self._spec.sampler
        if state.best_epoch is not None:
            self._reporter.note(
                f"Keeping epoch {state.best_epoch} of {len(state.history)}, the best on validation."
            )
        elif advice := overfitting_advice(state.history):
            self._reporter.warn(advice)
        export(self._spec, self.config, self._data, trainer, self._folder.path)
        check_saved_model(self._folder.path, self._spec, self._reporter)
        self._folder.update(
            epochs=len(state.history),
            steps=state.step,
            best_epoch=state.best_epoch,
            folds=self.config.ensemble.folds,
            timing=state.timing(sampler.examples / sampler.steps_per_epoch),
        )

    @contextmanager
    def _explaining_full_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if getattr(cause, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise RunError(
                f"The disk that holds {self._folder.path} is full. Earlier checkpoints are whole: "
                "free some space and pass --resume."
            ) from None
