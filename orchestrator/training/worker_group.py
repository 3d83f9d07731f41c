"""The workers of one run, as the loop sees them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from orchestrator.config.schema import ClusterSettings
from orchestrator.errors import ConfigError
from orchestrator.machine import available_cpus
from orchestrator.training.exchange import LocalExchange
from orchestrator.training.spec import TrainingSpec
from orchestrator.training.worker import Worker


class WorkerGroup(ABC):
    """Members are dealt out in turn: worker r of W holds members r, r + W, and so on."""

    size: int
    places: list[dict[str, Any]]
    """Per worker: node, pid, device and members."""
    server: dict[str, Any] | None = None

    @abstractmethod
    def call_some(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Runs a Worker method on the given ranks at once; the answers come in rank order."""

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.call_some(method, dict.fromkeys(range(len(self.places)), arguments))

    def each_member(self, method: str, values: Iterable[Any] | None = None) -> Iterator[Any]:
        """One answer per member, in order, with at most one member per worker in memory."""
        workers, given = len(self.places), None if values is None else iter(values)
        for k, first in enumerate(range(0, self.size, workers)):
            ranks = range(min(workers, self.size - first))
            yield from self.call_some(
                method, {rank: (k,) if given is None else (k, next(given)) for rank in ranks}
            )

    def in_member_order(self, shares: Sequence[np.ndarray]) -> np.ndarray:
        if len(shares) == 1:
            return shares[0]
        whole = np.empty((self.size, *shares[0].shape[1:]), shares[0].dtype)
        for rank, share in enumerate(shares):
            whole[rank :: len(shares)] = share
        return whole


class LocalWorkerGroup(WorkerGroup):
    def __init__(self, job: TrainingSpec, device: torch.device) -> None:
        exchange = LocalExchange(job.objective.term) if job.is_joint else None
        self._worker = Worker(job, 0, 1, device, exchange)
        self.size = len(job.specs)
        members = list(range(self.size))
        self.places = [
            {"node": "local", "pid": os.getpid(), "device": str(device), "members": members}
        ]

    def call_some(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [getattr(self._worker, method)(*arguments[0])]


def local_device(cluster: ClusterSettings) -> torch.device:
    if cluster.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if cluster.device == "cuda":
        raise ConfigError("cluster.device=cuda, but torch finds no GPU here.")
    return torch.device("cpu")


@contextmanager
def local_workers(job: TrainingSpec, cluster: ClusterSettings) -> Iterator[WorkerGroup]:
    before = torch.get_num_threads()
    wanted = cluster.cpus_per_worker or min(before, available_cpus())
    with torch_settings(int(wanted)):
        yield LocalWorkerGroup(job, local_device(cluster))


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
