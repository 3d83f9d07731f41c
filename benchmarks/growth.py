"""Time and memory of whole commands: with ten times the members or rows, and with no work."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from turns import Figures, in_turns, options


def command(*words: str, status: int = 0) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "ensemblage", *words],
            cwd=scratch,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, outcome, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(outcome)
        if process.returncode != status:
            raise SystemExit(f"ensemblage {' '.join(words)} ended with {process.returncode}.")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return {"seconds": time.perf_counter() - began, "megabytes": megabytes}


def tenfold(rounds: int) -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for rows in (20_000, 200_000):
            x = rng.normal(size=(rows, 20))
            table = np.column_stack([x, (x[:, :5] + rng.normal(size=(rows, 5))).argmax(1)])
            header = ",".join([*(f"x{n}" for n in range(20)), "y"])
            np.savetxt(Path(scratch, f"{rows}.csv"), table, "%.5g", ",", header=header, comments="")
        fixed = "data.target=y", "data.task=classification", "ensemble.model=mlp", "train.epochs=5"
        contenders = {
            f"{size} members, {rows:,} rows": functools.partial(
                command,
                "train",
                f"data.source={scratch}/{rows}.csv",
                f"ensemble.size={size}",
                *fixed,
            )
            for size, rows in ((16, 20_000), (160, 20_000), (16, 200_000))
        }
        medians = in_turns(contenders, rounds)
    base = next(iter(medians.values()))
    for name, figures in medians.items():
        parts = [f"{value:7.1f} {key} ({value / base[key]:.1f}x)" for key, value in figures.items()]
        print(f"{name:26}", *parts, flush=True)


def start(rounds: int) -> None:
    contenders = {
        "--help": functools.partial(command, "--help"),
        "config error": functools.partial(command, "train", "quickstart", "sed=1", status=2),
    }
    for name, figures in in_turns(contenders, rounds).items():
        print(f"{name:26} {figures['seconds']:.2f} s", flush=True)


if __name__ == "__main__":
    arguments = options(__doc__, "tenfold", "start")
    for case in arguments.cases:
        {"tenfold": tenfold, "start": start}[case](arguments.rounds)
