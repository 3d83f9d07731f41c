"""Gathers every member's scores at each step and answers each worker with its gradient."""

import os
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from secrets import token_bytes

import numpy as np

from members.diversity import DiversityTerm
from orchestrator.cluster.ports import CONNECT_SECONDS, listen

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class ServerAddress:
    host: str
    port: int
    key: bytes

    def connect(self, rank: int, timeout: float) -> Connection:
        connection = _wrap(socket.create_connection((self.host, self.port), CONNECT_SECONDS))
        _set_timeout(connection, max(timeout, CONNECT_SECONDS))
        answer_challenge(connection, self.key)
        deliver_challenge(connection, self.key)
        connection.send_bytes(rank.to_bytes(4))
        _set_timeout(connection, timeout)
        return connection


class ParameterServer:
    """Runs as a Ray actor, and needs no torch.

    It serves raw bytes over authenticated sockets, since actor calls cost more:
    see `benchmarks/exchange_speed.py transport`.
    """

    def __init__(self, term: DiversityTerm, size: int, workers: int, shards: int = 1) -> None:
        self._term, self._size, self._workers, self._shards = term, size, workers, shards
        self._key = token_bytes(32)

    def listen(self, host: str, ports: Sequence[int] | None = None) -> tuple[ServerAddress, int]:
        """Opens a port, and returns its address and this process's id."""
        self._listener = listen(host, ports)
        return ServerAddress(host, self._listener.getsockname()[1], self._key), os.getpid()

    def serve(self) -> None:
        """Serves until a worker leaves, then disconnects all, so that none waits for it."""
        by_rank: dict[int, Connection] = {}
        with self._listener:
            self._listener.settimeout(_POLL_SECONDS)
            while len(by_rank) < self._workers:
                with suppress(OSError):
                    # In a thread each, so that a peer that says nothing holds up nobody.
                    arguments = _wrap(self._listener.accept()[0]), by_rank
                    threading.Thread(target=self._handshake, args=arguments, daemon=True).start()
        with ExitStack() as stack, suppress(EOFError, OSError), np.errstate(all="ignore"):
            connections = [stack.enter_context(by_rank[rank]) for rank in range(self._workers)]
            while True:
                for shard in range(self._shards):
                    self._step(connections[shard :: self._shards])

    def _handshake(self, connection: Connection, by_rank: dict[int, Connection]) -> None:
        """Checks the key, and files the connection under its worker's rank."""
        try:
            _set_timeout(connection, CONNECT_SECONDS)
            deliver_challenge(connection, self._key)
            answer_challenge(connection, self._key)
            rank = int.from_bytes(connection.recv_bytes(4))
            # Workers and driver hold the deadlines: only they know when a pause is due.
            _set_timeout(connection, 0)
            by_rank[rank] = connection
        except (OSError, EOFError, AuthenticationError):
            connection.close()

    def _step(self, connections: list[Connection]) -> None:
        """For the workers that hold one shard of the batch."""
        parts = [np.frombuffer(connection.recv_bytes(), np.float32) for connection in connections]
        scores = np.empty((self._size, sum(map(len, parts)) // self._size))
        for rank, part in enumerate(parts):
            scores[rank :: len(parts)] = part.reshape(-1, scores.shape[1])
        for connection, answer in zip(
            connections, self._term.answers(scores, len(parts)), strict=True
        ):
            connection.send_bytes(answer.tobytes())


def _set_timeout(connection: Connection, seconds: float) -> None:
    """After this long without a byte moving, reads and writes raise OSError. 0 means never."""
    whole, part = divmod(min(seconds, 2**30), 1)
    with socket.socket(fileno=socket.dup(connection.fileno())) as view:
        view.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            view.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(whole), int(part * 1e6))
            )


def _wrap(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Notices a peer whose machine vanished, also on connections that idle for long.
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connected.detach())
