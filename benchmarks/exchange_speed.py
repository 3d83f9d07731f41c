"""What the exchange costs two workers, how it grows with workers, and what Ray calls would cost."""

import asyncio
import functools
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from turns import Figures, in_turns, options, paired_ratio, time_in_turns

from members.data.loading import load_data
from members.diversity import DiversityTerm
from orchestrator.cluster.parameter_server import ParameterServer, ServerAddress
from orchestrator.cluster.session import ray_session
from orchestrator.config.files import load_config
from orchestrator.config.schema import ClusterSettings
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import open_folder
from orchestrator.tracking.target import find_target
from orchestrator.tracking.tracker import tracking

BATCH, STEPS, STEPS_PER_EPOCH = 128, 2000, 12
INDEPENDENT, SINGLE = "2 workers, diversity 0", "1 worker"
LAYOUTS = {
    INDEPENDENT: {"objective.diversity": 0},
    "2 workers, parameter server": {},
    "2 workers, collective": {"cluster.exchange": "collective"},
    SINGLE: {"cluster.workers": 1},
}


def workers(data: Path, rounds: int) -> None:
    """Four runs, each on a Ray of its own, train an epoch in turn: too short for speed to drift."""
    with ExitStack() as stack:
        epochs = {name: stack.enter_context(frozen_run(data, own)) for name, own in LAYOUTS.items()}
        seconds = time_in_turns(epochs, 25 * rounds, warm_up=3)
    for name, own in seconds.items():
        kept, gain = (paired_ratio(seconds[other], own) for other in (INDEPENDENT, SINGLE))
        print(
            f"{name:28} {np.median(own) / STEPS_PER_EPOCH * 1e3:6.1f} ms a step  "
            f"{kept:.1%} of diversity 0  {gain:.2f} times one worker",
            flush=True,
        )


@contextmanager
def frozen_run(data: Path, layout: dict[str, Any]) -> Iterator[Callable[[], None]]:
    """A function that trains one epoch. Between calls, the run and its Ray take no CPU time."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    driver = context.Process(target=_train_when_told, args=(data, layout, there))
    driver.start()
    there.close()
    here.recv()
    root = psutil.Process(driver.pid)
    family = [root, *root.children(recursive=True)]

    def signal_all(number: int) -> None:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def epoch() -> None:
        signal_all(signal.SIGCONT)
        here.send(True)
        here.recv()
        signal_all(signal.SIGSTOP)

    try:
        signal_all(signal.SIGSTOP)
        yield epoch
    finally:
        signal_all(signal.SIGCONT)
        here.send(False)
        driver.join()


def _train_when_told(data: Path, layout: dict[str, Any], pipe: Connection) -> None:
    # Ray would take a process that was frozen while the others started for dead.
    os.environ.update(RAY_health_check_failure_threshold="1000")
    with tempfile.TemporaryDirectory() as scratch, open_folder(scratch + "/run", False) as folder:
        recipe = {
            "data": {"source": str(data / "cifar10"), "augment": ["crop", "flip"], "validation": 0},
            "data.limit": BATCH * STEPS_PER_EPOCH,
            "ensemble": {"model": "lenet5_wide", "size": 2},
            "train": {"epochs": 10_000, "lr": 1e-3},
            "cluster": {"workers": 2, "cpus_per_worker": 1, "device": "cpu"},
            "tracking.uri": f"sqlite:///{scratch}/mlflow.db",
        }
        config = load_config(recipe, layout)
        with tracking(folder, find_target(config.tracking), Reporter()) as begin_logging:
            run = Run(config, load_data(config.data), folder, Reporter())
            begin_logging()
            with closing(run.epochs()) as epochs:
                for _ in epochs:
                    pipe.send(None)
                    if not pipe.recv():
                        break


@contextmanager
def running_server(count: int) -> Iterator[tuple[ServerAddress, int]]:
    here, there = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(count, there), daemon=True)
    process.start()
    yield here.recv()
    process.join()


def _serve(count: int, pipe: Connection) -> None:
    server = ParameterServer(DiversityTerm("tight"), size=count, workers=count)
    pipe.send(server.listen("127.0.0.1"))
    server.serve()


def simulate(count: int) -> Figures:
    """The real server in its own process; this one plays `count` workers of one member each."""
    with running_server(count) as (address, pid):
        connections = [address.connect(rank, timeout=60) for rank in range(count)]
        scores = -np.random.default_rng(0).exponential(size=(count, BATCH)).astype(np.float32)
        messages = [row.tobytes() for row in scores]
        busy_before, began = sum(psutil.Process(pid).cpu_times()[:2]), time.perf_counter()
        for _ in range(STEPS):
            for connection, message in zip(connections, messages, strict=True):
                connection.send_bytes(message)
            answers = [connection.recv_bytes() for connection in connections]
        round_trip = (time.perf_counter() - began) / STEPS
        busy = (sum(psutil.Process(pid).cpu_times()[:2]) - busy_before) / STEPS
        for connection in connections:
            connection.close()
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


class ActorServer:
    """The parameter server as it would be with an actor call for each worker and step."""

    def __init__(self, count: int) -> None:
        self._term, self._scores = DiversityTerm("tight"), np.empty((count, BATCH))
        self._arrived, self._gradient = 0, asyncio.Future[np.ndarray]()

    async def exchange(self, rank: int, message: bytes) -> bytes:
        self._scores[rank], gradient = np.frombuffer(message, np.float32), self._gradient
        self._arrived += 1
        if self._arrived == len(self._scores):
            gradient.set_result(self._term.gradient(self._scores))
            self._arrived, self._gradient = 0, asyncio.Future()
        return (await gradient)[rank].tobytes()


def transport(rounds: int, count: int = 2, steps: int = 100) -> None:
    """This process plays the workers, against the real server and against an ActorServer."""
    scores = -np.random.default_rng(0).exponential(size=(count, BATCH)).astype(np.float32)
    messages = [row.tobytes() for row in scores]
    with ExitStack() as stack:
        stack.enter_context(ray_session(ClusterSettings(address="local")))
        import ray

        real = ray.remote(ParameterServer).remote(DiversityTerm("tight"), count, count)
        address, _ = ray.get(real.listen.remote("127.0.0.1"))
        real.serve.remote()
        connections = [stack.enter_context(address.connect(rank, 60)) for rank in range(count)]
        actor = ray.remote(num_cpus=0)(ActorServer).remote(count)

        def over_sockets() -> list[bytes]:
            for connection, message in zip(connections, messages, strict=True):
                connection.send_bytes(message)
            return [connection.recv_bytes() for connection in connections]

        def over_ray() -> list[bytes]:
            return ray.get([actor.exchange.remote(*each) for each in enumerate(messages)])

        assert over_sockets() == over_ray()
        contenders = {
            name: lambda step=step: [step() for _ in range(steps)]
            for name, step in {"sockets": over_sockets, "actor calls": over_ray}.items()
        }
        seconds = time_in_turns(contenders, 10 * rounds, warm_up=2)
    for name, own in seconds.items():
        ratio = paired_ratio(own, seconds["sockets"])
        print(f"{name:12} {np.median(own) / steps * 1e3:.2f} ms a step  {ratio:.1f} times sockets")


if __name__ == "__main__":
    arguments = options(__doc__, "workers", "server", "transport")
    if "workers" in arguments.cases:
        workers(arguments.data.resolve(), arguments.rounds)
    if "server" in arguments.cases:
        server(arguments.rounds)
    if "transport" in arguments.cases:
        transport(arguments.rounds)
