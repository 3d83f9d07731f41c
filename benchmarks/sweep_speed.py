"""Times the wine sweep against the same trials, trained one after another in one process.

    python benchmarks/sweep_speed.py winequality-white.csv

The sweep is timed as a user meets it: from the command's start to its end, with Ray's start,
MLflow and the report. The loop reads the data once, and neither logs nor reports.

With --against CHECKOUT it only times a sweep of 12 short trials, in turns with that version.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from members.data.loading import load_data
from orchestrator.config.files import load_config
from orchestrator.machine import available_cpus
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import open_folder
from orchestrator.sweep.space import Space

CONFIG = "sweep_wine"
SHORT = {
    "sweep.space.ensemble.size": [2, 4],
    "sweep.space.objective.l2": [2e-4],
    "train.epochs": 30,
}


def one_after_another(overrides: dict[str, Any], folder: Path, most: int | None) -> list[float]:
    """Each trial's seconds. One thread, since a second only slows networks this small."""
    config = load_config(CONFIG, overrides | {"cluster.cpus_per_worker": 1})
    space, data, lengths = Space(config), load_data(config.data), []
    for point, seed in [(point, seed) for point in space.points for seed in space.seeds][:most]:
        began = time.perf_counter()
        with open_folder(folder / str(len(lengths)), resume=False) as run_folder:
            list(Run(space.config_at(point, seed), data, run_folder, Reporter()).epochs())
        lengths.append(time.perf_counter() - began)
    return lengths


def sweep(overrides: dict[str, Any], folder: Path) -> tuple[float, dict[int, float]]:
    """Its seconds, and the megabytes of all its processes by the number of trials begun."""
    words = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "ensemblage", "sweep", CONFIG, *words, "--out", "sweep"]
    memory: dict[int, float] = {}
    began = time.perf_counter()
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            begun = len(list(folder.glob("sweep/trials/*")))
            if begun not in memory:
                memory[begun] = megabytes(process)
            time.sleep(0.2)
    if process.returncode:
        sys.exit("The sweep failed.")
    return time.perf_counter() - began, memory


def compare(overrides: dict[str, Any], folder: Path, other: Path) -> None:
    """Runs the two checkouts in the order ABBA, which cancels a steady drift."""
    this = Path(__file__).resolve().parents[1]
    totals = [0.0, 0.0]
    for side in (0, 1, 1, 0):
        os.environ["PYTHONPATH"] = checkout = str((this, other)[side])
        seconds, _ = sweep(overrides, Path(tempfile.mkdtemp(dir=folder)))
        totals[side] += seconds
        print(f"{checkout}  {seconds:.1f} s", flush=True)
    print(f"this over the other  {totals[0] / totals[1]:.2f}")


def megabytes(root: psutil.Process) -> float:
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("wine", type=Path, help="winequality-white.csv")
    parser.add_argument("--seconds", type=float, default=10, help="length of the shortest trial")
    parser.add_argument("--against", type=Path, help="another checkout, to time short sweeps with")
    arguments = parser.parse_args()
    overrides: dict[str, Any] = {"data.source": str(arguments.wine.resolve())}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.against:
            compare(overrides | SHORT, folder, arguments.against.resolve())
            return
        # The first point is the cheapest, and its first seed pays for the imports.
        probe = one_after_another(overrides | {"train.epochs": 100}, folder / "probe", most=2)[1]
        overrides["train.epochs"] = math.ceil(110 * arguments.seconds / probe)
        lengths = one_after_another(overrides, folder / "loop", most=None)
        seconds, memory = sweep(overrides, folder)
    print(
        f"{len(lengths)} trials of {overrides['train.epochs']} epochs, {min(lengths):.1f} to "
        f"{max(lengths):.1f} s each, on {available_cpus()} cores\n"
        f"one after another  {sum(lengths):.0f} s\n"
        f"sweep              {seconds:.0f} s\n"
        f"ratio              {seconds / sum(lengths):.2f}"
    )
    quarter = len(lengths) // 4
    for first in range(1, len(lengths), quarter):
        if sizes := [memory[n] for n in range(first, first + quarter) if n in memory]:
            last = first + quarter - 1
            print(f"memory, trials {first} to {last}: {statistics.median(sizes):,.0f} MB")


if __name__ == "__main__":
    main()
