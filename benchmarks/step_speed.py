"""An epoch of 80 small members, in turns with another checkout.

    python benchmarks/step_speed.py winequality-white.csv --against CHECKOUT

Each side trains in a process of its own, one epoch at a time while the other waits. Other work only
ever slows an epoch, so the fastest ones are compared.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np


def serve(wine: Path, epochs: int) -> None:
    """Trains an epoch for each line of input, and prints its seconds."""
    from orchestrator.config.files import load_config
    from orchestrator.machine import keep_freed_memory
    from orchestrator.progress import Reporter
    from orchestrator.run import Run
    from orchestrator.storage.run_folder import open_folder
    from orchestrator.training.defaults import load_for

    keep_freed_memory()  # As the command does.
    config = load_config(
        {
            "data": {"source": str(wine), "target": "quality", "task": "regression"},
            "ensemble": {"model": "mlp", "size": 80, "model_args": {"hidden": [50]}},
            "objective.diversity": 0.5,
            "train": {"epochs": epochs, "batch_size": 32},
        }
    )
    with open_folder("run", resume=False) as folder:
        run = Run(config, load_for(config), folder, Reporter()).epochs()
        for _ in sys.stdin:
            began = time.perf_counter()
            next(run)
            print(time.perf_counter() - began, flush=True)
        run.close()


def start(checkout: Path, wine: Path, turns: int, stack: ExitStack) -> subprocess.Popen[str]:
    options = [str(wine.resolve()), f"--turns={turns}", "--serve"]
    process = subprocess.Popen(
        [sys.executable, str(Path(__file__).resolve()), *options],
        cwd=stack.enter_context(tempfile.TemporaryDirectory()),
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return stack.enter_context(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("wine", type=Path, help="winequality-white.csv")
    parser.add_argument("--against", type=Path, help="another checkout")
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.wine, arguments.turns)
        return
    checkouts = [Path(__file__).resolve().parents[1]]
    if arguments.against:
        checkouts.append(arguments.against)
    seconds = np.zeros((len(checkouts), arguments.turns))
    with ExitStack() as stack:
        processes = [start(each, arguments.wine, arguments.turns, stack) for each in checkouts]
        for turn in range(arguments.turns):
            for side, process in enumerate(processes):
                print(file=process.stdin, flush=True)
                seconds[side, turn] = float(process.stdout.readline())
    fastest, median = seconds.min(1), np.median(seconds, 1)
    for side, checkout in enumerate(checkouts):
        print(f"{checkout}  fastest {fastest[side] * 1e3:.1f} ms, median {median[side] * 1e3:.1f}")
    if arguments.against:
        print(f"this over the other  {fastest[0] / fastest[1]:.2f}, {median[0] / median[1]:.2f}")


if __name__ == "__main__":
    main()
