"""What fusing and torch.compile gain over plain members, by kind of model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from turns import options, paired_ratio, time_in_turns

from members.data.loading import load_data
from orchestrator.config.files import load_config
from orchestrator.training.devices import torch_settings
from orchestrator.training.exchange import LocalExchange
from orchestrator.training.spec import make_spec
from orchestrator.training.worker import Worker

WAYS = {
    "plain": {"ensemble.fuse": False},
    "fused": {"ensemble.fuse": True},
    "auto, compiled": {"train.compile": True},
}


class Gated(nn.Module):
    """No plain stack of layers, so that it is fused through vmap."""

    def __init__(self, in_features: int, outputs: int) -> None:
        super().__init__()
        self.value, self.gate = nn.Linear(in_features, 50), nn.Linear(in_features, 50)
        self.head = nn.Linear(50, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.value(x) * self.gate(x).sigmoid())


def cases(data: Path) -> dict[str, tuple[dict[str, Any], int]]:
    """Each config, and the steps of a turn."""
    wine = {
        "data.source": str(data / "tabular/winequality-white.csv"),
        "data": {"target": "quality", "task": "regression"},
        "train.batch_size": 32,
    }
    cifar = {"data": {"source": str(data / "cifar10"), "limit": 1280}}
    mlp = wine | {"ensemble.model_args": {"hidden": [50]}}
    own = wine | {"ensemble.model": f"{__file__}:Gated"}
    return {
        "mlp2": (mlp | {"ensemble.size": 2}, 100),
        "mlp16": (mlp | {"ensemble.size": 16}, 50),
        "own2": (own | {"ensemble.size": 2}, 100),
        "own4": (own | {"ensemble.size": 4}, 100),
        "own16": (own | {"ensemble.size": 16}, 50),
        "lenet5": (cifar | {"ensemble": {"model": "lenet5", "size": 4}}, 4),
        "lenet5_wide": (cifar | {"ensemble": {"model": "lenet5_wide", "size": 4}}, 2),
    }


def stepper(given: dict[str, Any], way: str, steps: int) -> Callable[[], None]:
    config = load_config(given, WAYS[way])
    spec, _ = make_spec(config, load_data(config.data))
    with torch_settings(torch.get_num_threads()):
        worker = Worker(spec, 0, 1, torch.device("cpu"), LocalExchange(spec.objective.term))
        threads = torch.get_num_threads()  # The worker chooses.

    def run() -> None:
        with torch_settings(threads):
            worker.train(0, steps)

    return run


def main() -> None:
    arguments = options(__doc__, *cases(Path()))
    for case in arguments.cases:
        given, steps = cases(arguments.data.resolve())[case]
        torch.compiler.reset()
        ways = {way: stepper(given, way, steps) for way in WAYS}
        seconds = time_in_turns(ways, 5 * arguments.rounds, warm_up=2)
        plain = seconds.pop("plain")
        gains = (f"{way} {paired_ratio(plain, own):.2f}" for way, own in seconds.items())
        step = f"plain {np.median(plain) / steps * 1e3:6.2f} ms a step"
        print(f"{case:12}", step, *gains, sep="  ", flush=True)


if __name__ == "__main__":
    main()
