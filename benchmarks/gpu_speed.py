"""What fusing, packing, autotuning and lower precision gain on a GPU. Needs no Ray or MLflow."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from turns import options, paired_ratio, time_in_turns

from orchestrator.config.files import load_config
from orchestrator.training.defaults import load_for
from orchestrator.training.devices import local_device, torch_settings
from orchestrator.training.exchange import LocalExchange
from orchestrator.training.pack import PackedWorkers, Stack
from orchestrator.training.spec import make_spec
from orchestrator.training.worker import Worker
from orchestrator.training.worker_group import LocalWorkerGroup

RNG, STEPS = np.random.default_rng(0), 10
TABLE = RNG.normal(size=(4096, 32)), RNG.integers(0, 10, 4096)
IMAGES = RNG.integers(0, 256, (2048, 32, 32, 3), dtype=np.uint8), RNG.integers(0, 10, 2048)
CASES: dict[str, tuple[dict[str, Any], Any]] = {
    "mlp64": ({"model": "mlp", "size": 64, "model_args": {"dropout": 0.1}}, TABLE),
    "tabular": ({"model": "tabular"}, TABLE),
    "lenet5_wide": ({"model": "lenet5_wide"}, IMAGES),
    "resnet20": ({"model": "resnet20"}, IMAGES),
}
WAYS: dict[str, dict[str, Any]] = {
    "plain": {"ensemble.fuse": False},
    "auto": {},
    "autotuned, tf32": {"train.cudnn_benchmark": True, "train.precision": "tf32"},
    "bfloat16": {"train.precision": "bfloat16"},
}
SWEEPS = {"sweep_mlp": "mlp", "sweep_tabular": "tabular"}
SPACE = {
    "ensemble.size": [2, 4],
    "objective.diversity": [0, 0.5, 1],
    "train.lr": [0.005, 0.02],
    "ensemble.model_args.dropout": [0.1, 0.3],
}


def stepper(ensemble: dict[str, Any], data: Any, way: dict[str, Any]) -> Callable[[], None]:
    given = {"data.source": "<memory>", "ensemble": ensemble, "cluster.device": "cuda"}
    config = load_config(given, way)
    device = local_device(config.cluster)
    spec, _ = make_spec(config, load_for(config, data))
    worker = Worker(spec, 0, 1, device, LocalExchange(spec.objective.term))

    def run() -> None:
        with torch_settings(1, spec.settings):
            worker.train(0, STEPS)  # It ends by reading from the device.

    return run


def sweep_steppers(model: str) -> dict[str, Callable[[], None]]:
    """The same steps of a sweep's 24 trials, as one stack and one trial after another."""
    base = {"data.source": "<memory>", "ensemble.model": model, "cluster.device": "cuda"}
    points = itertools.product(*SPACE.values())
    configs = [load_config(base, dict(zip(SPACE, point, strict=True))) for point in points]
    data, device = load_for(configs[0], TABLE), local_device(configs[0].cluster)
    specs = [make_spec(config, data)[0] for config in configs]
    stack = Stack([PackedWorkers(spec, device, 1.0) for spec in specs], 1.0)
    workers = [LocalWorkerGroup(spec, device).worker for spec in specs]

    def run(trainers: Sequence[Stack | Worker]) -> None:
        with torch_settings(1, specs[0].settings):
            for trainer in trainers:
                trainer.train(0, STEPS)

    return {"packed": lambda: run([stack]), "unpacked": lambda: run(workers)}


def main() -> None:
    arguments = options(__doc__, *CASES, *SWEEPS)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for case in arguments.cases:
        if case in SWEEPS:
            seconds = time_in_turns(sweep_steppers(SWEEPS[case]), 6 * arguments.rounds, warm_up=2)
            step = f"unpacked {np.median(seconds['unpacked']) / STEPS * 1e3:6.2f} ms a step"
            gain = paired_ratio(seconds["unpacked"], seconds["packed"])
            print(f"{case:12}", step, f"packed {gain:.2f}", sep="  ", flush=True)
            continue
        ways = {name: stepper(*CASES[case], way) for name, way in WAYS.items()}
        seconds = time_in_turns(ways, 6 * arguments.rounds, warm_up=2)
        plain = seconds.pop("plain")
        gains = (f"{way} {paired_ratio(plain, own):.2f}" for way, own in seconds.items())
        step = f"plain {np.median(plain) / STEPS * 1e3:6.2f} ms a step"
        print(f"{case:12}", step, *gains, sep="  ", flush=True)


if __name__ == "__main__":
    main()
