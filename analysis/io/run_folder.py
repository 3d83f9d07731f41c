"""The names in a run's or sweep's folder, and reading its record (docs/run-folder.md)."""

import json
import re
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError

FORMAT = 1

RUN_FILE = "run.json"
CONFIG_FILE = "config.yaml"
HISTORY_FILE = "history.jsonl"
ANALYSIS_FILE = "analysis.json"
EXPLANATION_FILE = "explanation.json"
REPORT_FILE = "report.html"
BASELINES_FILE, FOLDS_FILE = "baselines.parquet", "folds.parquet"
SEEN_INPUTS_FILE = "seen_inputs.npy"
PREDICTIONS_DIR, REFIT_DIR = "predictions", "refit"
MODEL_DIR, MODEL_FILE = "model", "model.json"
CHECKPOINTS_DIR, MANIFEST_FILE = "checkpoints", "manifest.json"
ANALYSIS_INPUTS = (
    ANALYSIS_FILE,
    RUN_FILE,
    CONFIG_FILE,
    HISTORY_FILE,
    PREDICTIONS_DIR,
    BASELINES_FILE,
    SEEN_INPUTS_FILE,
    EXPLANATION_FILE,
)

SWEEP_FILE = "sweep.json"
POINTS_TABLE, TRIALS_TABLE = "points.parquet", "trials.parquet"
BEST_DIR, BEST_CONFIG_FILE = "best", "best.yaml"
TRIALS_DIR, ENSEMBLE_DIR = "trials", "ensemble"
TRIAL_NAME = re.compile(r"p\d+-s\d+")


def trial_name(point: int, seed: int) -> str:
    return f"p{point:03d}-s{seed}"


def predictions_file(folder: Path, split: str) -> Path:
    return folder / PREDICTIONS_DIR / f"{split}.parquet"


def read_record(folder: Path, notes: list[str] | None = None) -> dict[str, Any]:
    """Reads run.json, or gives {} if there is none. A newer format is refused.

    Damage raises InputError, unless there are `notes` to add a warning to.
    """
    file = folder / RUN_FILE
    if not file.is_file():
        return {}
    record = _parse(file.read_bytes())
    if not record:
        _report_damage(file, notes)
    elif isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise InputError(
            f"{file} was written by a newer Ensemblage: it has format {record['format']}, and "
            f"this version reads up to {FORMAT}. Upgrade to open it."
        )
    return record


def read_history(
    folder: Path, notes: list[str] | None = None, skip: int = 0
) -> list[dict[str, Any]]:
    """Reads the epochs in history.jsonl after the first `skip`. `notes` is as in read_record."""
    file = folder / HISTORY_FILE
    lines = file.read_bytes().split(b"\n")[skip:] if file.is_file() else []
    if notes is None:
        del lines[-1:]  # What follows the last line end may still be being written.
    epochs = [_parse(line) for line in lines if line.strip()]
    if not all(epochs):
        _report_damage(file, notes)
    return [epoch for epoch in epochs if epoch]


def is_sweep(folder: Path) -> bool:
    return "sweep" in read_record(folder, notes=[])


def _parse(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content.decode("utf-8-sig", "replace")))
    except (ValueError, TypeError):
        return {}


def _report_damage(file: Path, notes: list[str] | None) -> None:
    if notes is None:
        raise InputError(f"{file} is damaged.")
    notes.append(f"{file.name} is damaged, and the report leaves out what could not be read.")
