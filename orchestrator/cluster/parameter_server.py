"""Gathers every member's scores at each step and answers each worker with its gradient."""

import os
import socket
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from secrets import token_bytes

import numpy as np

from members.diversity import DiversityTerm
from orchestrator.cluster.connections import ServerAddress, accept


class ParameterServer:
    """Runs as a Ray actor, and needs no torch.

    It serves over plain sockets, since an actor call for each step costs several times as much:
    see `benchmarks/exchange_speed.py transport`.
    """

    def __init__(self, term: DiversityTerm, size: int, workers: int) -> None:
        self._term, self._size, self._workers = term, size, workers
        self._key = token_bytes(32)

    def listen(self, host: str) -> tuple[ServerAddress, int]:
        """Opens a port, and returns its address and this process's id."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=1024)
        return ServerAddress(host, self._listener.getsockname()[1], self._key), os.getpid()

    def serve(self) -> None:
        """Serves until a worker leaves, then disconnects all, so that none waits for it."""
        with self._listener, ExitStack() as stack:
            by_rank = dict(accept(self._listener, self._key) for _ in range(self._workers))
            connections = [stack.enter_context(by_rank[rank]) for rank in range(self._workers)]
            with suppress(EOFError, OSError), np.errstate(all="ignore"):
                while True:
                    self._step(connections)

    def _step(self, connections: list[Connection]) -> None:
        parts = [np.frombuffer(connection.recv_bytes(), np.float32) for connection in connections]
        scores = np.empty((self._size, sum(map(len, parts)) // self._size))
        for rank, part in enumerate(parts):
            scores[rank :: self._workers] = part.reshape(-1, scores.shape[1])
        gradient = self._term.gradient(scores)
        for rank, connection in enumerate(connections):
            connection.send_bytes(gradient[rank :: self._workers].tobytes())
