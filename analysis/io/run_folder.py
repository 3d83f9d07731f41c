"""The names in a run's or sweep's folder, and reading its record.

Run folder:
    config.yaml: The config with every default and `auto` resolved. Training from it repeats the
        run.
    run.json: The run's state, with the keys below.
    history.jsonl: A line per epoch: `epoch`, `step`, `time`, `seconds`, `lr`, and the `train` and
        `validation` losses.
    checkpoints/: What `--resume` goes on from. A finished run no longer needs it.
    model/: The trained members and their preprocessing.
    predictions/: Every member's outputs for each split.
    columns/: The held-out rows' values, for segments. `test_other.parquet` has the columns that are
        no input, dropped ones included.
    analysis.json, explanation.json: What `analyze --json` and `explain --json` print. `predict`
        reads the `predictors` and `calibration` of the first.
    baselines.parquet: The baselines' test predictions.
    folds.parquet: With `ensemble.folds`, each row's fold.
    seen_inputs.npy: Sorted 64-bit hashes of the inputs that training and validation saw, also in
        the runs that it started from. Absent for Datasets.
    report.html: The analysis, as one page that fetches nothing. It includes `config.yaml`.

Keys of run.json:
    format: 1.
    id, name: The id ties the folder to its MLflow run, across resumes.
    status: `running`, `finished`, `failed`, `interrupted`, or `stopped` for a trial that a sweep
        pruned. After SIGKILL it stays `running`.
    error: Why the run failed, or null.
    fingerprint, pinned: Hashes of the examples and their split; of the code and weights that it
        began with.
    warnings: What was found wrong with the data.
    versions: Of Ensemblage and torch.
    driver, server: `node` and `pid` of the driver, and of any parameter server, with its `port`.
    workers: Of each: `node`, `pid`, `device` and `members`; on Ray also `resources` and `gpus`.
    restarts: How often this invocation restarted its workers.
    epochs, steps, best_epoch: How long it trained, and the epoch that it kept.
    refit: With `train.refit`, its `examples` and `steps`.
    folds: `ensemble.folds`, or null.
    timing: `seconds`, `examples_per_second`, and the steps' `data_share`, `compute_share` and
        `exchange_share`.
    trials: In a sweep's `ensemble/`, the trials that its members come from.
    mlflow: `uri`, `experiment_id` and `run_id`, once logging has ended.
"""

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
PREDICTIONS_DIR, COLUMNS_DIR, REFIT_DIR = "predictions", "columns", "refit"
MODEL_DIR, MODEL_FILE = "model", "model.json"
CHECKPOINTS_DIR, MANIFEST_FILE = "checkpoints", "manifest.json"
ANALYSIS_INPUTS = (
    ANALYSIS_FILE,
    RUN_FILE,
    CONFIG_FILE,
    HISTORY_FILE,
    PREDICTIONS_DIR,
    COLUMNS_DIR,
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
