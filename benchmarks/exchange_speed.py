"""What the exchange costs two workers, and how the parameter server's time grows with workers."""

import functools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from turns import Figures, in_turns, options, train

from members.data.loading import load_data
from orchestrator.config_files import load_config
from orchestrator.training.exchange import CollectiveExchange, LocalExchange, ServerExchange
from orchestrator.training.job import plan_job
from orchestrator.training.links import Address
from orchestrator.training.parameter_server import ParameterServer
from orchestrator.training.worker import Worker

BATCH, STEPS, STRETCH = 128, 2000, 8


def recipe(data: Path) -> dict[str, Any]:
    return {
        "data": {"source": str(data / "cifar10"), "limit": 2560, "augment": ["crop", "flip"]},
        "ensemble": {"model": "lenet5_wide", "size": 2},
        "train": {"epochs": 4, "lr": 1e-3},
        "cluster": {"workers": 2, "cpus_per_worker": 1, "device": "cpu"},
    }


def workers(data: Path, rounds: int) -> None:
    job = recipe(data)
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


def _take_turns(rank: int, data: Path, store: str, address: Address, turns: int) -> None:
    """One of two processes, which switch layout after each of the loop's one-second stretches."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    config = load_config(recipe(data), {"train.epochs": 1000})
    job, _ = plan_job(config, load_data(config.data))
    term, cpu = job.objective.term, torch.device("cpu")
    layouts = {
        "2 workers, diversity 0": Worker(job, rank, 2, cpu, None),
        "2 workers, parameter server": Worker(
            job, rank, 2, cpu, ServerExchange(address.connect(rank, None))
        ),
        "2 workers, collective": Worker(job, rank, 2, cpu, CollectiveExchange(term, 2)),
        "1 worker": None if rank else Worker(job, 0, 1, cpu, LocalExchange(term)),
    }
    seconds = np.zeros((turns + 1, len(layouts)))
    for turn in range(turns + 1):
        for place, worker in enumerate(layouts.values()):
            dist.barrier()
            began = time.perf_counter()
            if worker is not None:
                worker.train(turn * STRETCH, (turn + 1) * STRETCH)
            dist.barrier()
            seconds[turn, place] = (time.perf_counter() - began) / STRETCH
    steps = seconds[1:]  # The first turn warms up.
    for name, own in zip(layouts, steps.T, strict=True) if rank == 0 else []:
        print(
            f"{name:28} {np.median(own) * 1e3:6.1f} ms a step  "
            f"{np.median(steps[:, 0] / own):6.1%} of diversity 0  "
            f"{np.median(steps[:, -1] / own):.2f}x one worker",
            flush=True,
        )
    dist.destroy_process_group()


def stretches(data: Path, rounds: int) -> None:
    """The product's workers and exchanges without Ray, in turns short enough to outrun drift."""
    with running_server(2) as (address, _), tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_take_turns, (data, f"{scratch}/store", address, 7 * rounds), 2)


@contextmanager
def running_server(count: int) -> Iterator[tuple[Address, int]]:
    here, there = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(count, there), daemon=True)
    process.start()
    yield here.recv()
    process.join()


def _serve(count: int, pipe: Connection) -> None:
    server = ParameterServer("tight", size=count, workers=count)
    pipe.send(server.listen("127.0.0.1"))
    server.serve()


def simulate(count: int) -> Figures:
    """The real server in its own process; this one plays `count` workers of one member each."""
    with running_server(count) as (address, pid):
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
    arguments = options(__doc__, "workers", "stretches", "server")
    if "stretches" in arguments.cases:
        stretches(arguments.data.resolve(), arguments.rounds)
    if "workers" in arguments.cases:
        workers(arguments.data.resolve(), arguments.rounds)
    if "server" in arguments.cases:
        server(arguments.rounds)
