"""Trains several runs in this process as one stack, while each keeps its own Trainer."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import torch

from members.data.base import to_device
from members.diversity import DiversityTerm
from members.execution.packed import PackedGroup, stack_key
from orchestrator.config.schema import ClusterSettings, TrainSettings
from orchestrator.training.devices import local_device
from orchestrator.training.exchange import PackedExchange
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.trainer import Ready
from orchestrator.training.worker import StepResults, ValidationResults, Worker
from orchestrator.training.worker_group import (
    OUTPUTS_PER_CALL,
    LocalWorkerGroup,
    Pace,
    WorkerGroup,
    local_settings,
)


class PackedWorkers(LocalWorkerGroup):
    """One run's members. They save, export and predict by themselves, and train in a Stack."""

    def __init__(self, spec: TrainingSpec, device: torch.device, fraction: float) -> None:
        if device.type == "cpu":  # Even one member, since a CPU draws the same masks either way.
            members = [
                replace(m, config=replace(m.config, fuse=True, channels_last=False))
                for m in spec.members
            ]
            spec = replace(spec, members=members)
        super().__init__(spec, device, fraction)
        self.spec, self.key = spec, stack_key(self.worker.group)
        self.results: StepResults | None = None
        self._seconds_in_stack = 0.0

    def train(self, start: int, stop: int, validation: slice | None) -> list[StepResults]:
        """Hands over its part of the steps that the stack has just taken."""
        if self.key is None:
            return super().train(start, stop, validation)
        results, self.results = self.results, None
        assert results is not None
        self._seconds_in_stack += results.seconds
        if validation is not None and start + len(results.rows) == stop:
            results.validation = results.validation or self.worker.validate(validation)
        return [results]

    def clock(self) -> float:
        return super().clock() + self._seconds_in_stack


class Stack:
    """The members of some runs at the same step, and the one Worker that trains them all."""

    def __init__(self, runs: Sequence[PackedWorkers], fraction: float) -> None:
        group = PackedGroup([run.worker.group for run in runs])
        self._runs, self._spec = runs, runs[0].spec
        self._members = [np.flatnonzero(group.owners == owner) for owner in range(len(runs))]
        weights = np.array([run.spec.objective.diversity for run in runs], np.float32)
        shape = (-1, 1, *[1] * len(self._spec.task.score_shape))
        diversity = to_device(weights[group.owners].reshape(shape), group.device)
        objective = replace(self._spec.objective, diversity=diversity)
        spec = replace(self._spec, members=list(group.specs), objective=objective)
        terms = self._terms()
        exchange = PackedExchange(terms, group.device) if terms else None
        self._worker = Worker(
            spec, 0, 1, group.device, exchange, device_fraction=fraction, group=group
        )
        self._size = len(group.specs)

    def train(self, start: int, stop: int) -> float:
        """Leaves each run its results, and returns the seconds. An epoch's end is validated too."""
        began, spec = time.perf_counter(), self._spec
        results, examples = self._worker.train(start, stop), len(spec.splits["validation"])
        ends_epoch = stop % spec.sampler.steps_per_epoch == 0
        validated = None
        # A larger split is left to each run, which takes it in parts.
        if ends_epoch and 0 < examples * self._size * spec.task.width <= OUTPUTS_PER_CALL:
            validated = self._worker.validate(slice(0, examples))
        seconds = time.perf_counter() - began
        for owner, (run, members) in enumerate(zip(self._runs, self._members, strict=True)):
            share = len(members) / self._size
            run.results = StepResults(
                results.scores[members],
                results.rows,
                data_seconds=share * results.data_seconds,
                exchange_seconds=share * results.exchange_seconds,
                seconds=share * seconds,
            )
            if validated is not None:
                sums = validated.probabilities
                own = None if sums is None else sums[owner : owner + 1]
                run.results.validation = ValidationResults(validated.scores[members], own)
        return seconds

    def close(self) -> None:
        self._worker.close()

    def _terms(self) -> list[tuple[DiversityTerm, np.ndarray]]:
        """Runs of one size and measure share a term, which keeps them apart as it does folds."""
        alike = defaultdict(list)
        for run, members in zip(self._runs, self._members, strict=True):
            if run.spec.is_joint:
                alike[run.spec.objective.term, len(members)].append(members)
        return [
            (replace(term, folds=term.folds * len(members)), np.concatenate(members))
            for (term, _), members in alike.items()
        ]


class Pack:
    """For runs that share data, model shape, batches, schedule and seed.

    Give `workers` to each Run. Once all that are left have yielded Ready, call `train`, and let
    those that it names go on to their next Ready.
    """

    def __init__(self, cluster: ClusterSettings) -> None:
        self._device, self._fraction = local_device(cluster), cluster.gpus_per_worker or 1.0
        self._stacks: dict[tuple[PackedWorkers, ...], Stack] = {}
        self._pace = Pace()

    @contextmanager
    def workers(self, spec: TrainingSpec) -> Iterator[WorkerGroup]:
        with closing(PackedWorkers(spec, self._device, self._fraction)) as workers:
            yield workers

    def train(self, waiting: Sequence[Ready]) -> list[Ready]:
        """Trains the runs that are furthest behind, at most until they have caught up."""
        start = min(each.step for each in waiting)
        due = [each for each in waiting if each.step == start]
        ahead = [each.step for each in waiting if each.step > start]
        stop = self._pace.stop(start, min([due[0].epoch_end, *ahead]))
        alike = defaultdict(list)
        for each in due:
            assert isinstance(each.workers, PackedWorkers)
            if each.workers.key is not None:
                alike[each.workers.key].append(each.workers)
        self._restack([tuple(runs) for runs in alike.values()])
        seconds = sum(stack.train(start, stop) for stack in self._stacks.values())
        self._pace.record(stop - start, seconds)
        return due

    def close(self) -> None:
        self._restack([])

    def _restack(self, wanted: list[tuple[PackedWorkers, ...]]) -> None:
        for runs in set(self._stacks) - set(wanted):
            self._stacks.pop(runs).close()
        for runs in wanted:
            if runs not in self._stacks:
                self._stacks[runs] = Stack(runs, self._fraction)


@contextmanager
def open_pack(cluster: ClusterSettings, settings: TrainSettings) -> Iterator[Pack]:
    with local_settings(cluster, settings), closing(Pack(cluster)) as pack:
        yield pack
