"""The workers of one run, as the trainer sees them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np
import torch

from orchestrator.config.schema import ClusterSettings
from orchestrator.machine import available_cpus
from orchestrator.training.devices import explaining_device_errors, local_device, torch_settings
from orchestrator.training.exchange import LocalExchange
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")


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
        self._worker = Worker(spec, 0, 1, device, exchange, device_fraction=fraction)
        self.size = len(spec.members)
        members = list(range(self.size))
        self.places = [
            {"node": "local", "pid": os.getpid(), "device": str(device), "members": members}
        ]

    def execute_each(self, calls: Mapping[int, Call[R]]) -> list[R]:
        return [call(self._worker) for call in calls.values()]

    def close(self) -> None:
        self._worker.close()


@contextmanager
def local_workers(spec: TrainingSpec, cluster: ClusterSettings) -> Iterator[WorkerGroup]:
    threads = cluster.cpus_per_worker or min(torch.get_num_threads(), available_cpus())
    device, fraction = local_device(cluster), cluster.gpus_per_worker or 1.0
    with (
        torch_settings(int(threads), spec.settings),
        explaining_device_errors(),
        closing(LocalWorkerGroup(spec, device, fraction)) as workers,
    ):
        yield workers
