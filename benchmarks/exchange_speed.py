"""What the exchange costs two workers, and how the parameter server's time grows with workers."""

import functools
import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
from turns import Figures, in_turns, options, train

from orchestrator.training.parameter_server import ParameterServer

BATCH, STEPS = 128, 2000


def workers(data: Path, rounds: int) -> None:
    job = {
        "data": {"source": str(data / "cifar10"), "limit": 2560, "augment": ["crop", "flip"]},
        "ensemble": {"model": "lenet5_wide", "size": 2},
        "train": {"epochs": 4, "lr": 1e-3},
        "cluster": {"workers": 2, "cpus_per_worker": 1, "device": "cpu"},
    }
    layouts = {
        "2 workers, diversity 0": {"objective.diversity": 0},
        "2 workers, parameter server": {},
        "2 workers, collective": {"cluster.exchange": "collective"},
        "1 worker": {"cluster.workers": 1},
    }
    medians = in_turns(
        {name: functools.partial(train, job | own) for name, own in layouts.items()}, rounds
    )
    alone, single = (medians[name]["step"] for name in ("2 workers, diversity 0", "1 worker"))
    for name, figures in medians.items():
        step = figures["step"]
        print(
            f"{name:28} {step * 1e3:6.1f} ms a step  {alone / step:6.1%} of diversity 0  "
            f"{single / step:.2f}x one worker  {figures['waiting']:.1%} waiting",
            flush=True,
        )


def _serve(count: int, pipe: Connection) -> None:
    server = ParameterServer("tight", size=count, workers=count)
    pipe.send(server.listen("127.0.0.1"))
    server.serve()


def simulate(count: int) -> Figures:
    """The real server in its own process; this one plays `count` workers of one member each."""
    here, there = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(count, there))
    process.start()
    address, pid = here.recv()
    links = [address.connect(rank, timeout=60) for rank in range(count)]
    scores = -np.random.default_rng(0).exponential(size=(count, BATCH)).astype(np.float32)
    messages = [row.tobytes() for row in scores]
    busy_before, began = sum(psutil.Process(pid).cpu_times()[:2]), time.perf_counter()
    for _ in range(STEPS):
        for link, message in zip(links, messages, strict=True):
            link.send_bytes(message)
        answers = [link.recv_bytes() for link in links]
    round_trip = (time.perf_counter() - began) / STEPS
    busy = (sum(psutil.Process(pid).cpu_times()[:2]) - busy_before) / STEPS
    for link in links:
        link.close()
    process.join()
    return {"server": busy, "round trip": round_trip, "bytes": len(messages[0]) + len(answers[0])}


def server(rounds: int) -> None:
    counts = {
        f"{count} workers": functools.partial(simulate, count) for count in (2, 4, 8, 16, 32, 64)
    }
    for name, figures in in_turns(counts, rounds).items():
        print(
            f"{name:11} server {figures['server'] * 1e3:.2f} ms a step  round trip "
            f"{figures['round trip'] * 1e3:.2f} ms  {figures['bytes']:.0f} bytes a worker",
            flush=True,
        )


if __name__ == "__main__":
    arguments = options(__doc__, "workers", "server")
    if "workers" in arguments.cases:
        workers(arguments.data.resolve(), arguments.rounds)
    if "server" in arguments.cases:
        server(arguments.rounds)
