"""Ways to turn one worker's scores into its answer: its part of the diversity gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from members.data.base import to_device
from members.diversity import DiversityTerm


class PeerLostError(Exception):
    """The exchange broke or timed out because of some other process, which the message may name."""


@contextmanager
def blaming_peers() -> Iterator[None]:
    """Around torch's collectives. A fault of this worker's own device stays what it is."""
    try:
        yield
    except RuntimeError as error:
        if "CUDA" in str(error) and not isinstance(error, dist.DistError):
            raise
        raise PeerLostError from error


class Exchange(Protocol):
    """Two calls, so that a worker can prepare its next batch between them."""

    def send(self, scores: Tensor) -> None: ...

    def receive(self) -> Tensor: ...


class LocalExchange:
    """For a worker that holds every member."""

    def __init__(self, term: DiversityTerm) -> None:
        self._term = term

    def send(self, scores: Tensor) -> None:
        self._scores = scores

    def receive(self) -> Tensor:
        return _answers(self._scores, self._term, 1)[0]


class PackedExchange:
    """For a worker that holds several ensembles. Each term couples the members that it lists."""

    def __init__(
        self, terms: Sequence[tuple[DiversityTerm, np.ndarray]], device: torch.device
    ) -> None:
        self._terms = [(term, to_device(members, device)) for term, members in terms]

    def send(self, scores: Tensor) -> None:
        self._scores = scores

    def receive(self) -> Tensor:
        gradient = torch.zeros_like(self._scores)
        for term, members in self._terms:
            (answer,) = _answers(self._scores.index_select(0, members), term, 1)
            gradient.index_copy_(0, members, answer)
        return gradient


class ServerExchange:
    """Sends 4 bytes per own member and score to the parameter server, and gets as many back."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, scores: Tensor) -> None:
        self._like = scores
        try:
            self._connection.send_bytes(scores.cpu().numpy().tobytes())
        except OSError as error:
            raise PeerLostError from error

    def receive(self) -> Tensor:
        try:
            answer = bytearray(self._connection.recv_bytes())
        except (OSError, EOFError) as error:
            raise PeerLostError from error
        gradient = np.frombuffer(answer, np.float32).reshape(-1, *self._like.shape[1:])
        return to_device(gradient, self._like.device)


class CollectiveExchange:
    """All-gathers the scores on a process group; every worker then computes the gradient."""

    def __init__(self, term: DiversityTerm, size: int, group: dist.ProcessGroup) -> None:
        self._term, self._size, self._group = term, size, group
        self._rank, self._workers = dist.get_rank(group), dist.get_world_size(group)
        self._on_host = dist.get_backend(group) == "gloo"

    def send(self, scores: Tensor) -> None:
        self._device = scores.device
        most = -(-self._size // self._workers)
        own = (scores.cpu() if self._on_host else scores).contiguous()
        if len(own) < most:
            own = torch.cat([own, own[:1]])
        self._gathered = own.new_empty((self._workers, *own.shape))
        with blaming_peers():
            self._pending = dist.all_gather(list(self._gathered), own, self._group, async_op=True)

    def receive(self) -> Tensor:
        with blaming_peers():
            self._pending.wait()  # With NCCL the device's queue waits, and this thread goes on.
        # Members are assigned round-robin, so this puts them in order and the padding last.
        scores = self._gathered.transpose(0, 1).flatten(0, 1)[: self._size]
        return to_device(_answers(scores, self._term, self._workers)[self._rank], self._device)


def _answers(scores: Tensor, term: DiversityTerm, workers: int) -> list[Tensor]:
    if scores.is_cpu:  # NumPy's calls cost a fraction of torch's on arrays this small.
        with np.errstate(all="ignore"):
            return list(map(torch.from_numpy, term.answers(scores.numpy(), workers)))
    return term.answers(scores, workers, torch)
