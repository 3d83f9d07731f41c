"""The workers of one run, as the trainer sees them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np
import torch

from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import ConfigError
from orchestrator.machine import available_cpus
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
    """Worker r of W holds members r, r + W, and so on."""

    size: int
    places: list[dict[str, Any]]
    """Per worker: node, pid, device and members."""
    server: dict[str, Any] | None = None

    @abstractmethod
    def execute_each(self, calls: Sequence[Call[R]]) -> list[R]:
        """Runs calls[r] on worker r, all at once. There may be fewer calls than workers."""

    def execute(self, call: Call[R]) -> list[R]:
        """Runs the call on every worker."""
        return self.execute_each([call] * len(self.places))

    def each_member(self, make_call: Callable[[int], Call[R]]) -> Iterator[R]:
        """One result per member, in order, with at most one member per worker in memory.

        `make_call` is given each member's position on its worker.
        """
        workers = len(self.places)
        for k, first in enumerate(range(0, self.size, workers)):
            yield from self.execute_each(
                [make_call(k) for _ in range(min(workers, self.size - first))]
            )

    def in_member_order(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """[M, ...] from each worker's [m, ...]."""
        if len(parts) == 1:
            return parts[0]
        whole = np.empty((self.size, *parts[0].shape[1:]), parts[0].dtype)
        for rank, part in enumerate(parts):
            whole[rank :: len(parts)] = part
        return whole


class LocalWorkerGroup(WorkerGroup):
    def __init__(self, spec: TrainingSpec, device: torch.device) -> None:
        exchange = LocalExchange(spec.objective.term) if spec.is_joint else None
        self._worker = Worker(spec, 0, 1, device, exchange)
        self.size = len(spec.members)
        members = list(range(self.size))
        self.places = [
            {"node": "local", "pid": os.getpid(), "device": str(device), "members": members}
        ]

    def execute_each(self, calls: Sequence[Call[R]]) -> list[R]:
        return [call(self._worker) for call in calls]


def local_device(cluster: ClusterSettings) -> torch.device:
    if cluster.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if cluster.device == "cuda":
        raise ConfigError("cluster.device=cuda, but torch finds no GPU here.")
    return torch.device("cpu")


@contextmanager
def local_workers(spec: TrainingSpec, cluster: ClusterSettings) -> Iterator[WorkerGroup]:
    before = torch.get_num_threads()
    wanted = cluster.cpus_per_worker or min(before, available_cpus())
    with torch_settings(int(wanted)):
        yield LocalWorkerGroup(spec, local_device(cluster))


@contextmanager
def torch_settings(threads: int) -> Iterator[None]:
    """Sets what training needs, and puts the caller's settings back."""
    before = torch.get_num_threads(), torch.backends.cudnn.deterministic
    torch.set_num_threads(max(1, threads))
    torch.backends.cudnn.deterministic = True
    try:
        with torch.inference_mode(False):
            yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.deterministic = before[1]
