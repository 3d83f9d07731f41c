"""Runs contenders in turns, so that a machine's drift falls on all alike."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import quantile_test

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
Figures = dict[str, float]


def options(description: str | None, *cases: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/results.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()!r}")
    return arguments


def in_turns(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    """The median of each figure of each contender."""
    seen: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            seen[name].append(contender())
            print(f"  {name}: {seen[name][-1]}", file=sys.stderr, flush=True)
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in seen.items()
    }


def time_in_turns(
    contenders: Mapping[str, Callable[[], object]], turns: int, warm_up: int
) -> dict[str, np.ndarray]:
    """The seconds of each call. The order changes, so that none always follows the same other."""
    names, shuffler = list(contenders), np.random.default_rng(0)
    seconds = np.zeros((len(names), warm_up + turns))
    for turn in range(warm_up + turns):
        for place in shuffler.permutation(len(names)):
            began = time.perf_counter()
            contenders[names[place]]()
            seconds[place, turn] = time.perf_counter() - began
    return dict(zip(names, seconds[:, warm_up:], strict=True))


@dataclass(frozen=True)
class Ratio:
    median: float
    low: float
    high: float

    def __format__(self, form: str) -> str:
        return f"{self.median:{form}} ({self.low:{form}} to {self.high:{form}})"


def paired_ratio(above: np.ndarray, below: np.ndarray) -> Ratio:
    """The median of the ratios within each turn, and its 95% interval."""
    ratios = above / below
    return Ratio(float(np.median(ratios)), *quantile_test(ratios).confidence_interval(0.95))


def train(config: Mapping[str, Any]) -> Figures:
    """Runs `ensemblage train` as a user does, with tracking and checkpoints on."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.yaml").write_text(json.dumps(config, default=str))
        command = [sys.executable, "-m", "ensemblage", "train", "config.yaml", "--out", "run"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        record, analysis = (Path(scratch, "run", f"{name}.json") for name in ("run", "analysis"))
        if done.returncode or "mlflow" not in json.loads(record.read_text()):
            raise SystemExit(done.stderr)
        lines = Path(scratch, "run", "history.jsonl").read_text().splitlines()
        first, last = json.loads(lines[0]), json.loads(lines[-1])
        quality = json.loads(analysis.read_text())["metrics"]["ensemble"]
        return {
            "epoch": (last["time"] - first["time"]) / (len(lines) - 1),
            "quality": quality["accuracy"] if "accuracy" in quality else quality["rmse"] ** 2,
        }
