"""The workers of one run, as the trainer sees them."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np
import torch

from orchestrator.config.schema import ClusterSettings, TrainSettings
from orchestrator.machine import available_cpus
from orchestrator.training.devices import explaining_device_errors, local_device, torch_settings
from orchestrator.training.exchange import LocalExchange
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.worker import StepResults, Worker

P = ParamSpec("P")
R = TypeVar("R")
OUTPUTS_PER_CALL = 4_000_000
# Workers run this long undisturbed; it bounds how late a NaN or Ctrl-C is noticed.
_SECONDS_PER_CALL = 1.0


class Pace:
    """Learns how many steps fit into one call."""

    def __init__(self) -> None:
        self._steps = 1

    def stop(self, start: int, latest: int) -> int:
        return min(start + self._steps, latest)

    def record(self, steps: int, seconds: float) -> None:
        fitting = int(_SECONDS_PER_CALL * steps / max(1e-6, seconds))
        self._steps = max(1, min(fitting, 16 * self._steps))


class Call(Generic[R]):
    """A method of Worker with its arguments, which mypy checks and pickle can send."""

    def __init__(
        self, method: Callable[Concatenate[Worker, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._method, self._args, self._kwargs = method, args, kwargs

    def __call__(self, worker: Worker) -> R:
        return self._method(worker, *self._args, **self._kwargs)


class WorkerGroup(ABC):
    """Each run of `shards` workers holds the same members: the r-th has r, r + stride, etc."""

    size: int
    shards: int = 1
    places: list[dict[str, Any]]
    """Per worker: node, pid, device and members."""
    server: dict[str, Any] | None = None

    @abstractmethod
    def execute_each(self, calls: Mapping[int, Call[R]]) -> list[R]:
        """Runs each call on the worker of that rank, all at once."""

    def can_grow(self) -> bool:
        """Whether a restart would bring back workers that were lost."""
        return False

    def train(self, start: int, stop: int, validation: slice | None) -> list[StepResults]:
        """About a second of these steps. With the last of them, it validates on those examples."""
        reached = self._pace.stop(start, stop)
        call = Call(Worker.train, start, reached)
        if reached == stop and validation is not None:
            call = Call(Worker.train_and_validate, start, stop, validation)
        results = self.execute(call)
        self._pace.record(reached - start, max(each.seconds for each in results))
        return results

    def clock(self) -> float:
        """Seconds, of which differences are the time spent on this run."""
        return time.perf_counter()

    @cached_property
    def _pace(self) -> Pace:
        return Pace()

    def execute(self, call: Call[R]) -> list[R]:
        """Runs the call on every worker."""
        return self.execute_each(dict.fromkeys(range(len(self.places)), call))

    def each_member(
        self, make_call: Callable[[int], Call[R]], on_all_shards: bool = False
    ) -> Iterator[R]:
        """Results in the members' order, with at most one member per worker in memory.

        `make_call` is given each member's position on its workers.
        """
        stride, copies = len(self.places) // self.shards, self.shards if on_all_shards else 1
        for k, first in enumerate(range(0, self.size, stride)):
            calls = enumerate(make_call(k) for _ in range(min(stride, self.size - first)))
            yield from self.execute_each(
                {r * self.shards + shard: call for r, call in calls for shard in range(copies)}
            )

    def join_shards(self, parts: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """One [m, n, ...] for each run of workers, from each worker's [m, its rows, ...]."""
        if self.shards == 1:
            return parts
        starts = range(0, len(parts), self.shards)
        return [np.concatenate(parts[start : start + self.shards], axis=1) for start in starts]

    def in_member_order(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """[M, n, ...] from each worker's [m, its rows, ...]."""
        if len(parts := self.join_shards(parts)) == 1:
            return parts[0]
        whole = np.empty((self.size, *parts[0].shape[1:]), parts[0].dtype)
        for rank, part in enumerate(parts):
            whole[rank :: len(parts)] = part
        return whole


class LocalWorkerGroup(WorkerGroup):
    def __init__(self, spec: TrainingSpec, device: torch.device, fraction: float = 1.0) -> None:
        exchange = LocalExchange(spec.objective.term) if spec.is_joint else None
        self.worker = Worker(spec, 0, 1, device, exchange, device_fraction=fraction)
        self.size = len(spec.members)
        members = list(range(self.size))
        self.places = [
            {"node": "local", "pid": os.getpid(), "device": str(device), "members": members}
        ]

    def execute_each(self, calls: Mapping[int, Call[R]]) -> list[R]:
        return [call(self.worker) for call in calls.values()]

    def close(self) -> None:
        self.worker.close()


@contextmanager
def local_workers(spec: TrainingSpec, cluster: ClusterSettings) -> Iterator[WorkerGroup]:
    device, fraction = local_device(cluster), cluster.gpus_per_worker or 1.0
    with (
        local_settings(cluster, spec.settings),
        closing(LocalWorkerGroup(spec, device, fraction)) as workers,
    ):
        yield workers


@contextmanager
def local_settings(cluster: ClusterSettings, settings: TrainSettings) -> Iterator[None]:
    """Sets up this process for training."""
    threads = cluster.cpus_per_worker or min(torch.get_num_threads(), available_cpus())
    with torch_settings(int(threads), settings), explaining_device_errors():
        yield
