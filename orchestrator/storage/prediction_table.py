"""The table that `predict` gives: its columns, and where it may be written."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from analysis.io.errors import InputError
from analysis.io.redaction import redact
from analysis.io.run_folder import (
    COLUMNS_DIR,
    POINTS_TABLE,
    PREDICTIONS_DIR,
    RUN_FILE,
    TRIALS_TABLE,
)
from analysis.io.uris import is_uri
from members.specs import TARGET_FORMS

SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}


def file_suffix(out: str) -> str | None:
    """That of the one file which `out` names. None for a folder of Parquet parts."""
    path = out.partition("?")[0] if is_uri(out) else out
    suffix = PurePosixPath(path).suffix.lower()
    if not suffix or path.endswith("/") or os.path.isdir(out):
        return None
    if suffix not in SEPARATORS:
        raise InputError(
            f"--out {redact(out)} must end in .csv, .tsv or .parquet, or in / for a folder."
        )
    return suffix


def check_destination(out: str, inputs: str | None, resume: bool) -> None:
    """Refuses a place that cannot be written, or whose loss the user would regret."""
    is_folder, shown = file_suffix(out) is None, redact(out)
    if resume and not is_folder:
        raise InputError(f"--resume needs a folder as --out: the file {shown} is written whole.")
    if inputs is not None:
        place, source = _normalised(out), _normalised(inputs)
        both_exist = os.path.exists(out) and os.path.exists(inputs)
        if place == source or (both_exist and os.path.samefile(out, inputs)):
            raise InputError(f"--out {shown} would overwrite the input. Choose another name.")
        if is_folder and place.startswith(f"{source}/"):
            raise InputError(f"--out {shown} lies within the input. Choose another folder.")
    if is_uri(out):
        return
    path = Path(out).resolve()
    if is_folder and path.is_file():
        raise InputError(f"--out {shown} is a file. Name a folder, or a .csv, .tsv or .parquet.")
    is_stored = path.parent.name in (PREDICTIONS_DIR, COLUMNS_DIR)
    of_run = is_stored and (path.parents[1] / RUN_FILE).exists()
    of_sweep = path.name in (POINTS_TABLE, TRIALS_TABLE) and path.with_name(RUN_FILE).exists()
    if path.exists() and (of_run or of_sweep):
        raise InputError(f"--out {shown} would overwrite a run's own results. Choose another name.")


def _normalised(place: str) -> str:
    if is_uri(place):
        return place.partition("?")[0].rstrip("/")
    return os.path.realpath(os.path.expanduser(place))


def prediction_columns(task: str, names: Sequence[Any]) -> list[str]:
    """`names` are the classes, targets or labels."""
    form = TARGET_FORMS[task]
    predictions = ["prediction"] if form.has_classes else for_each_target("prediction", names)
    if form.has_probabilities:
        return [*predictions, *probability_columns(names), "disagreement"]
    return [*predictions, *for_each_target("disagreement", names)]


def probability_columns(names: Sequence[Any]) -> list[str]:
    return [f"probability_{name}" for name in names]


def for_each_target(column: str, targets: Sequence[Any]) -> list[str]:
    return [column] if len(targets) == 1 else [f"{column}_{name}" for name in targets]
