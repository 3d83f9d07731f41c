"""Ways to turn one worker's scores into its part of the diversity gradient."""

from multiprocessing.connection import Connection
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from members.diversity import DiversityTerm


class PeerLostError(Exception):
    """The exchange broke or timed out because of some other process."""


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
        return _gradient(self._scores, self._term)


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
        gradient = np.frombuffer(answer, np.float32).reshape(self._like.shape)
        return torch.from_numpy(gradient).to(self._like.device)


class CollectiveExchange:
    """All-gathers the scores on the process group; every worker then computes the gradient."""

    def __init__(self, term: DiversityTerm, size: int) -> None:
        self._term, self._size = term, size
        self._rank, self._workers = dist.get_rank(), dist.get_world_size()
        self._on_host = dist.get_backend() == "gloo"

    def send(self, scores: Tensor) -> None:
        self._device = scores.device
        most = -(-self._size // self._workers)
        own = (scores.cpu() if self._on_host else scores).contiguous()
        if len(own) < most:
            own = torch.cat([own, own[:1]])
        self._gathered = own.new_empty((self._workers, *own.shape))
        try:
            self._pending = dist.all_gather(list(self._gathered), own, async_op=True)
        except RuntimeError as error:
            raise PeerLostError from error

    def receive(self) -> Tensor:
        try:
            self._pending.wait()
        except RuntimeError as error:
            raise PeerLostError from error
        # Members are assigned round-robin, so this puts them in order and the padding last.
        scores = self._gathered.transpose(0, 1).flatten(0, 1)[: self._size]
        return _gradient(scores, self._term)[self._rank :: self._workers].to(self._device)


def _gradient(scores: Tensor, term: DiversityTerm) -> Tensor:
    if scores.is_cpu:  # NumPy's calls cost a fraction of torch's on arrays this small.
        with np.errstate(all="ignore"):
            return torch.from_numpy(term.gradient(scores.numpy()))
    gradient: Tensor = term.gradient(scores, torch)
    return gradient
