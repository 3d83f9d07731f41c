"""What the exchange costs two workers, and how the parameter server's time grows with workers."""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
from turns import Figures, in_turns, options, paired_ratio, time_in_turns

from members.data.loading import load_data
from orchestrator.cluster.session import ray_session
from orchestrator.config_files import load_config
from orchestrator.progress import Reporter
from orchestrator.run_folder import open_folder
from orchestrator.tracking.destination import find_destination
from orchestrator.tracking.tracker import tracking
from orchestrator.training.links import Address
from orchestrator.training.parameter_server import ParameterServer
from orchestrator.training.run import Run

BATCH, STEPS, STEPS_PER_EPOCH = 128, 2000, 8
INDEPENDENT, JOINT, SINGLE = "2 workers, diversity 0", "2 workers, parameter server", "1 worker"
LAYOUTS = {
    INDEPENDENT: {"objective.diversity": 0},
    JOINT: {},
    "2 workers, collective": {"cluster.exchange": "collective"},
    SINGLE: {"cluster.workers": 1},
}


def workers(data: Path, rounds: int) -> None:
    # Apart, since a waiting run's helpers take 4% of a core, which only two workers would miss.
    for baseline, *others in ([name for name in LAYOUTS if name != SINGLE], [SINGLE, JOINT]):
        steps = step_seconds([baseline, *others], data, 30 * rounds)
        for name, own in steps.items():
            ratio = f"  {paired_ratio(steps[baseline], own):.3f} times the throughput"
            step = f"{np.median(own) * 1e3:6.1f} ms a step"
            print(f"{name:28} {step}{ratio if name in others else ''}", flush=True)


def step_seconds(layouts: list[str], data: Path, turns: int) -> dict[str, np.ndarray]:
    """The runs live on one Ray and train an epoch each in turn, short enough to outrun drift."""
    recipe = {
        "data": {"source": str(data / "cifar10"), "augment": ["crop", "flip"], "validation": 0},
        "data.limit": BATCH * STEPS_PER_EPOCH,
        "ensemble": {"model": "lenet5_wide", "size": 2},
        "train": {"epochs": 10_000, "lr": 1e-3},
        # Each still runs one thread. Reserving a whole core would leave room for only one run.
        "cluster": {"workers": 2, "cpus_per_worker": 0.25, "device": "cpu"},
    }
    # So that the controllers together poll as often as one does.
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = str(len(layouts))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        recipe["tracking.uri"] = f"sqlite:///{scratch}/mlflow.db"
        common = load_config(recipe)
        loaded, epochs = load_data(common.data), {}
        stack.enter_context(ray_session(common.cluster))
        for number, name in enumerate(layouts):
            folder = stack.enter_context(open_folder(f"{scratch}/{number}", resume=False))
            run = Run(load_config(recipe, LAYOUTS[name]), loaded, folder, Reporter())
            stack.enter_context(tracking(folder, find_destination(common.tracking), Reporter()))()
            epochs[name] = stack.enter_context(closing(run.epochs())).__next__
        seconds = time_in_turns(epochs, turns, warm_up=3)
    return {name: own / STEPS_PER_EPOCH for name, own in seconds.items()}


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
    arguments = options(__doc__, "workers", "server")
    if "workers" in arguments.cases:
        workers(arguments.data.resolve(), arguments.rounds)
    if "server" in arguments.cases:
        server(arguments.rounds)
