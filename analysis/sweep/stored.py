"""The sweep folder's format: points in run.json, and a run folder per trial (docs/sweeps.md)."""

import itertools
import json
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError

FORMAT = 1
SWEEP_FILE = "sweep.json"
SIZE, L2 = "ensemble.size", "objective.l2"
DIVERSITY, MEASURE = "objective.diversity", "objective.measure"
ALWAYS_STORED = (SIZE, DIVERSITY, MEASURE, L2)
TRIAL_NAME = re.compile(r"p\d+-s\d+")
Settings = Mapping[str, Any]
"""A point: the swept keys and ALWAYS_STORED, but no measure where diversity is 0."""


def trial_name(point: int, seed: int) -> str:
    return f"p{point:03d}-s{seed}"


def control_of(settings: Settings) -> dict[str, Any]:
    """The same settings, with the members trained alone."""
    return {key: value for key, value in settings.items() if key != MEASURE} | {DIVERSITY: 0.0}


def best_point(losses: Mapping[int, float], points: list[dict[str, Any]]) -> int | None:
    """The lowest mean validation loss. A tie goes to independent training, then to the first."""
    return min(losses, key=lambda at: (losses[at], points[at][DIVERSITY] != 0, at), default=None)


@dataclass(frozen=True)
class StoredTrial:
    point: int
    seed: int
    folder: Path
    status: str
    error: str | None
    epochs: int | None
    seconds: float | None
    """The median epoch's time, times the epochs: a process's first step also pays for imports."""
    workers: int


@dataclass(frozen=True)
class StoredSweep:
    name: str
    status: str
    keys: list[str]
    seeds: list[int]
    points: list[dict[str, Any]]
    trials: list[StoredTrial]


def is_sweep(folder: Path) -> bool:
    try:
        return "sweep" in json.loads((folder / "run.json").read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def check_format(record: Mapping[str, Any], folder: Path) -> None:
    if record["sweep"]["format"] > FORMAT:
        raise InputError(f"{folder} was written by a newer Ensemblage. Upgrade to open it.")


def read_sweep(folder: Path) -> StoredSweep:
    file = folder / "run.json"
    try:
        record = json.loads(file.read_bytes())
        check_format(record, folder)
        keys, seeds, points = (list(record["sweep"][key]) for key in ("keys", "seeds", "points"))
        if not all({SIZE, DIVERSITY, L2} <= point.keys() for point in points):
            raise KeyError
        name, status, trials = str(record["name"]), str(record["status"]), []
        for point in range(len(points)):
            for seed in seeds:
                file = folder / "trials" / trial_name(point, seed) / "run.json"
                if file.is_file():
                    trials.append(_trial(point, seed, file))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file} is damaged.") from None
    return StoredSweep(name, status, keys, seeds, points, trials)


def _trial(point: int, seed: int, file: Path) -> StoredTrial:
    record = json.loads(file.read_bytes())
    return StoredTrial(
        point,
        seed,
        file.parent,
        record["status"],
        record.get("error"),
        record.get("epochs"),
        _steady_seconds(file.with_name("history.jsonl")),
        len(record.get("workers") or [None]),
    )


def _steady_seconds(history: Path) -> float | None:
    try:
        clock = [json.loads(line)["seconds"] for line in history.read_bytes().split(b"\n")[:-1]]
        epochs = [end - start for start, end in itertools.pairwise([0, *clock])]
        return float(statistics.median_low(epochs) * len(epochs))
    except (OSError, ValueError, KeyError, TypeError):
        return None
