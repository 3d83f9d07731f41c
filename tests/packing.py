"""Trains runs in one stack or one by one, without Ray."""

import signal
from contextlib import suppress

import numpy as np

from analysis.storage import read_predictions
from orchestrator.config.files import load_config
from orchestrator.errors import DivergedError
from orchestrator.interrupts import Interrupted, Interrupts
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import RunFolder
from orchestrator.training.defaults import load_for
from orchestrator.training.devices import local_device
from orchestrator.training.pack import PackedWorkers, Stack, open_pack
from orchestrator.training.spec import make_spec
from orchestrator.training.trainer import Ready

X = np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
TABLE, VALUES = (X, X[:, :3].argmax(1)), (X, X[:, 0] * X[:, 1])
BASE = {
    "data.source": "<memory>",
    "ensemble.model": "mlp",
    "train": {"epochs": 2, "batch_size": 16},
    "cluster.device": "cpu",
}


def _runs(points, data, root, pack=None):
    configs = [load_config(BASE, point) for point in points]
    loaded = load_for(configs[0], data)
    folders = [RunFolder(root / str(number)) for number in range(len(points))]
    pairs = zip(configs, folders, strict=True)
    return folders, [Run(config, loaded, folder, Reporter(), pack=pack) for config, folder in pairs]


def train_alone(points, data, root):
    folders, runs = _runs(points, data, root)
    for run in runs:
        list(run.epochs())
    return folders


def train_packed(points, data, root, interrupt_at=None):
    """`interrupt_at` gives each run the step after which it gets a signal."""
    first, waiting = load_config(BASE, points[0]), {}

    def advance(events, interrupts, last):
        with suppress(StopIteration, DivergedError, Interrupted):
            ready = next(event for event in events if isinstance(event, Ready))
            interrupts.received = signal.SIGINT if ready.step >= last else None
            waiting[ready] = events, interrupts, last

    with open_pack(first.cluster, first.train) as pack:
        folders, runs = _runs(points, data, root, pack)
        for run, last in zip(runs, interrupt_at or [np.inf] * len(runs), strict=True):
            interrupts = Interrupts()
            advance(run.events(interrupts), interrupts, last)
        assert len({ready.workers.key for ready in waiting} - {None}) == 1
        while waiting:
            for ready in pack.train(list(waiting)):
                advance(*waiting.pop(ready))
    return folders


def assert_same(packed, alone, atol=2e-5):
    for ours, theirs in zip(packed, alone, strict=True):
        files = [run.path / "predictions/test.parquet" for run in (ours, theirs)]
        np.testing.assert_allclose(*(read_predictions(f).outputs() for f in files), atol=atol)
        assert ours.record()["best_epoch"] == theirs.record()["best_epoch"]
        for line, expected in zip(ours.history(), theirs.history(), strict=True):
            assert (line["step"], line["lr"]) == (expected["step"], expected["lr"])
            for split in ("train", "validation"):
                assert line[split].keys() == expected[split].keys()
                for name, value in expected[split].items():
                    np.testing.assert_allclose(line[split][name], value, rtol=atol, atol=atol)


def stack_of(points, data):
    configs = [load_config(BASE, point) for point in points]
    loaded, device = load_for(configs[0], data), local_device(configs[0].cluster)
    return Stack([PackedWorkers(make_spec(c, loaded)[0], device, 1.0) for c in configs], 1.0)
