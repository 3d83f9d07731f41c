"""Prepares batches ahead in loader processes, with the results that this process would get."""

import fcntl
import os
import socket
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from analysis.io.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

# Starting the processes, and passing a batch between them, cost about a fifth of these.
_WORTH_STARTING_SECONDS, _WORTH_PASSING_SECONDS = 0.5, 0.002
_FEWEST, _MOST = 4, 16
_HUNG_SECONDS = 60.0


class Prefetcher:
    """With `workers=None`, reads in this process until that proves slow."""

    def __init__(self, workers: int | None = 0, cores: int = 1, pin_memory: bool = False) -> None:
        self._is_automatic, self._pin_memory = workers is None, pin_memory
        self._workers = min(max(cores, _FEWEST), _MOST) if workers is None else workers
        self._seconds, self._reads = 0.0, 0

    def map(self, read: Callable[[T], R], tasks: Sequence[T]) -> Generator[R, None, None]:
        """`read` of each task, in order. Closing the generator ends the processes."""
        done = 0
        while done < len(tasks):
            if self._pays() and len(tasks) - done > 1:
                try:
                    for result in self._in_processes(read, tasks[done:]):
                        yield result
                        done += 1
                    return
                except Exception as error:
                    failure, self._workers = str(error).strip().rpartition("\n")[2], 0
                if not self._is_automatic:
                    read(tasks[done])  # An error of the data's own is clearer from here.
                    raise InputError(
                        f"The data cannot be read in a loader process: {failure} "
                        "Set data.loader_workers=0."
                    )
            began = perf_counter()
            result = read(tasks[done])
            self._seconds, self._reads = self._seconds + perf_counter() - began, self._reads + 1
            yield result
            done += 1

    def _pays(self) -> bool:
        is_slow = self._seconds > max(_WORTH_STARTING_SECONDS, self._reads * _WORTH_PASSING_SECONDS)
        return self._workers > 0 and (is_slow or not self._is_automatic)

    def _in_processes(self, read: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        # A Dataset's own threads do not survive the fork, and it may wait for them for ever.
        timeout = _HUNG_SECONDS + 100 * self._seconds / self._reads if self._is_automatic else 0
        # torch warns of more processes than cores, which is right for data that waits on I/O.
        with warnings.catch_warnings(action="ignore"):
            return iter(
                DataLoader(
                    _Reader(read),
                    batch_size=None,
                    sampler=tasks,
                    num_workers=min(self._workers, len(tasks)),
                    collate_fn=lambda batch: batch,
                    pin_memory=self._pin_memory,
                    timeout=timeout,
                    worker_init_fn=_detach_from_parent,
                    # Other start methods pickle the Dataset, whose class may not be importable.
                    multiprocessing_context="fork",
                    generator=torch.Generator(),
                )
            )


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, task: Any) -> Any:
        return self._read(task)


def _detach_from_parent(_: int) -> None:
    """Forked processes share file positions and connections, and would read each other's data."""
    # A signal to the whole job must leave the parent the time to write its checkpoint.
    os.setpgid(0, 0)
    this = psutil.Process()
    for file in this.open_files():
        # Opened anew for reading only: what writes as it reads then fails, and loses nothing.
        if fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
            with open(file.path, "rb", buffering=0) as own:
                own.seek(os.lseek(file.fd, 0, os.SEEK_CUR))
                os.dup2(own.fileno(), file.fd)
    for connection in this.net_connections("inet"):
        with suppress(OSError), socket.socket() as unconnected:
            os.dup2(unconnected.fileno(), connection.fd)
