"""Gathers every member's scores at each step and answers each worker with its gradient."""

import os
from contextlib import suppress

import numpy as np

from members.diversity import DiversityTerm
from orchestrator.cluster.connections import Address, Link, Listener, set_timeout


class ParameterServer:
    """Runs as a Ray actor, but serves over plain sockets, and needs no torch."""

    def __init__(self, term: DiversityTerm, size: int, workers: int) -> None:
        self._term, self._size, self._workers = term, size, workers

    def listen(self, host: str) -> tuple[Address, int]:
        self._listener = Listener(host)
        return self._listener.address, os.getpid()

    def serve(self) -> None:
        """Serves until a worker leaves, then hangs up on all, so that none waits for it."""
        links: dict[int, Link] = {}
        try:
            while len(links) < self._workers:
                if arrival := self._listener.accept(patience=60):
                    links[arrival[0]] = arrival[1]
                    # Workers and driver hold the deadlines: only they know when a pause is due.
                    set_timeout(arrival[1], None)
            with suppress(EOFError, OSError), np.errstate(all="ignore"):
                ordered = [links[rank] for rank in range(self._workers)]
                while True:
                    self._step(ordered)
        finally:
            self._listener.close()
            for link in links.values():
                link.close()

    def _step(self, links: list[Link]) -> None:
        shares = [np.frombuffer(link.recv_bytes(), np.float32) for link in links]
        scores = np.empty((self._size, sum(map(len, shares)) // self._size))
        for rank, share in enumerate(shares):
            scores[rank :: self._workers] = share.reshape(-1, scores.shape[1])
        gradient = self._term.gradient(scores)
        for rank, link in enumerate(links):
            link.send_bytes(gradient[rank :: self._workers].tobytes())
