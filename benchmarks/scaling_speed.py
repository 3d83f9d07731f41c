"""What slow data, a slow store and a slow network cost. On made-up data, without Ray."""

import functools
import multiprocessing
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from turns import Figures, in_turns, options, paired_ratio, time_in_turns

from analysis.io.remote_folder import RemoteFolder
from members.models.builtin import BUILT_IN
from orchestrator.cluster.parameter_server import ParameterServer, ServerAddress
from orchestrator.config.files import load_config
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.remote_sync import RemoteSync
from orchestrator.storage.run_folder import RunFolder
from orchestrator.training.defaults import load_for
from orchestrator.training.exchange import ServerExchange
from orchestrator.training.spec import TrainingSpec, make_spec
from orchestrator.training.worker import Worker

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(4096, 32)).astype(np.float32), RNG.integers(0, 10, 4096)
BASE = {
    "data": {"source": "<memory>", "validation": 0, "test": 0},
    "ensemble": {"model": "mlp", "size": 4},
    "cluster": {"device": "cpu", "cpus_per_worker": 1},
}
LOADERS, EPOCHS, BATCH = 4, 4, 64


class Waiting(torch.utils.data.Dataset):
    """Each item takes 2 ms to arrive."""

    targets = Y

    def __len__(self) -> int:
        return len(X)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        time.sleep(0.002)
        return X[row], Y[row]


def plain_loop() -> Figures:
    members = [BUILT_IN["mlp"](input_shape=[32], outputs=10) for _ in range(4)]
    optimizer = torch.optim.Adam([p for member in members for p in member.parameters()])
    loader = torch.utils.data.DataLoader(
        Waiting(), BATCH, shuffle=True, num_workers=LOADERS, persistent_workers=True
    )
    began = time.perf_counter()
    for x, y in (batch for _ in range(EPOCHS) for batch in loader):
        optimizer.zero_grad()
        sum(torch.nn.functional.cross_entropy(member(x), y) for member in members).backward()
        optimizer.step()
    return {"examples": EPOCHS * len(X) / (time.perf_counter() - began)}


def our_loop(workers: int | None) -> Figures:
    train = {"epochs": 10_000, "batch_size": BATCH}
    with training({"data.loader_workers": workers, "train": train}, Waiting()) as epochs:
        began = time.perf_counter()
        for _ in range(EPOCHS):
            next(epochs)
        return {"examples": EPOCHS * len(X) / (time.perf_counter() - began)}


@contextmanager
def training(given: dict[str, Any], data: Any, store: Any = None) -> Iterator[Iterator[Any]]:
    config = load_config(BASE, given)
    with tempfile.TemporaryDirectory() as name:
        folder = RunFolder(Path(name), store and RemoteSync(store, Path(name)))
        with closing(Run(config, load_for(config, data), folder, Reporter()).epochs()) as epochs:
            yield epochs


def loader(rounds: int) -> None:
    """Whole trainings, with the start of their loader processes."""
    contenders = {
        f"DataLoader, {LOADERS} workers": plain_loop,
        f"loader_workers={LOADERS}": functools.partial(our_loop, LOADERS),
        "loader_workers unset": functools.partial(our_loop, None),
    }
    found = in_turns(contenders, rounds)
    plain = next(iter(found.values()))["examples"]
    for name, figures in found.items():
        print(f"{name:24} {figures['examples']:6.0f} a second  {figures['examples'] / plain:.1%}")


class SlowStore(RemoteFolder):
    seconds = 0.0

    def upload(self, name: str, content: BinaryIO) -> None:
        time.sleep(self.seconds)
        super().upload(name, content)


def checkpoints(rounds: int, every: float = 5.0) -> None:
    """Two runs train short epochs in turns. Total times count, since few epochs checkpoint."""
    given = {"ensemble.model_args.hidden": [512, 512], "train.epochs": 100_000}
    data = X[:1024], Y[:1024]
    with tempfile.TemporaryDirectory() as remote, ExitStack() as stack:
        store = SlowStore(Path(remote).as_uri())
        # The clock runs on during the other's turns, so checkpoints are twice as far apart on it.
        saving = training(given | {"checkpoint.every": 2 * every}, data, store)
        runs = {
            "with": stack.enter_context(saving),
            "without": stack.enter_context(training(given | {"checkpoint.every": 1e9}, data)),
        }
        store.seconds = 5.0
        turns = {name: functools.partial(next, epochs) for name, epochs in runs.items()}
        seconds = time_in_turns(turns, 100 * rounds, warm_up=3)
        store.seconds = 0.0
    own, other = seconds["with"], seconds["without"]
    picks = RNG.integers(len(own), size=(2000, len(own)))
    low, high = np.quantile(own[picks].sum(1) / other[picks].sum(1) - 1, [0.025, 0.975])
    print(
        f"A checkpoint every {every:g} s of {own.sum():.0f} s costs "
        f"{own.sum() / other.sum() - 1:.1%} ({low:.1%} to {high:.1%})"
    )


def _serve_with_delay(spec: TrainingSpec, round_trip: float, pipe: Connection) -> None:
    """The real server, behind a relay that holds each message for half the round trip."""

    def relay(source: socket.socket, target: socket.socket) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while message := source.recv(1 << 20):
                time.sleep(round_trip / 2)
                target.sendall(message)

    server = ParameterServer(spec.objective.term, len(spec.members), 2)
    address, _ = server.listen("127.0.0.1")
    threading.Thread(target=server.serve, daemon=True).start()
    front = socket.create_server((address.host, 0))
    pipe.send(replace(address, port=front.getsockname()[1]) if round_trip else address)
    while True:
        ends = front.accept()[0], socket.create_connection((address.host, address.port))
        for direction in (ends, ends[::-1]):
            threading.Thread(target=relay, args=direction, daemon=True).start()


def _train_when_told(
    spec: TrainingSpec, rank: int, servers: dict[str, ServerAddress | None], pipe: Connection
) -> None:
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    workers = {
        name: Worker(spec, rank, 2, cpu, server and ServerExchange(server.connect(rank, 600)))
        for name, server in servers.items()
    }
    while True:
        name, steps = pipe.recv()
        workers[name].train(0, steps)
        pipe.send(None)


def _started(stack: ExitStack, target: Callable[..., None], *arguments: Any) -> Connection:
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=target, args=(*arguments, there))
    process.start()
    stack.callback(process.kill)
    return here


def latency(rounds: int) -> None:
    """Two worker processes with a member each, joint through a delayed server or independent."""
    images = RNG.integers(0, 256, (1024, 32, 32, 3), dtype=np.uint8), Y[:1024]
    for model, data, steps in (("tabular", (X, Y), 40), ("lenet5_wide", images, 3)):
        config = load_config(BASE, {"ensemble": {"model": model, "size": 2}})
        spec, _ = make_spec(config, load_for(config, data))
        with ExitStack() as stack:
            servers: dict[str, ServerAddress | None] = {"independent": None}
            for ms in (0, 1, 10):
                servers[f"{ms} ms"] = _started(stack, _serve_with_delay, spec, ms / 1e3).recv()
            pipes = [_started(stack, _train_when_told, spec, rank, servers) for rank in range(2)]

            def turn(name: str, steps: int = steps, pipes: list[Connection] = pipes) -> None:
                for pipe in pipes:
                    pipe.send((name, steps))
                for pipe in pipes:
                    pipe.recv()

            turns = {name: functools.partial(turn, name) for name in servers}
            seconds = time_in_turns(turns, 10 * rounds, warm_up=2)
        alone = seconds.pop("independent")
        kept = (f"{name} {paired_ratio(alone, own):.0%}" for name, own in seconds.items())
        print(f"{model:12} {np.median(alone) / steps * 1e3:.1f} ms a step", *kept, sep="  ")


if __name__ == "__main__":
    cases = {"loader": loader, "checkpoints": checkpoints, "latency": latency}
    arguments = options(__doc__, *cases)
    torch.set_num_threads(1)
    for case in arguments.cases:
        cases[case](arguments.rounds)
