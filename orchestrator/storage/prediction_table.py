"""The table that `predict` gives: its columns, and writing it as CSV, TSV or Parquet."""

import csv
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.atomic import replacing
from analysis.io.errors import InputError
from analysis.io.run_folder import POINTS_TABLE, PREDICTIONS_DIR, RUN_FILE, TRIALS_TABLE

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"[-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def check_destination(out: Path, inputs: str) -> None:
    """Refuses a file that cannot be written, or whose loss the user would regret."""
    if out.suffix.lower() not in _SEPARATORS:
        raise InputError(f"--out {out} must end in .csv, .tsv or .parquet.")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if out.exists() and os.path.exists(inputs) and out.samefile(inputs):
        raise InputError(f"--out {out} would overwrite the input. Choose another name.")
    place = out.resolve()
    of_run = place.parent.name == PREDICTIONS_DIR and (place.parents[1] / RUN_FILE).exists()
    of_sweep = place.name in (POINTS_TABLE, TRIALS_TABLE) and place.with_name(RUN_FILE).exists()
    if out.exists() and (of_run or of_sweep):
        raise InputError(f"--out {out} would overwrite a run's own results. Choose another name.")


def write_table(table: "pd.DataFrame", out: Path) -> None:
    """Leaves either the whole new file or the old one."""
    try:
        with replacing(out) as partial:
            _write(table, partial, _SEPARATORS[out.suffix.lower()])
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from None


def _write(table: "pd.DataFrame", file: Path, separator: str | None) -> None:
    if separator is None:
        table.to_parquet(file, index=False)
        return
    texts = [name for name, kind in table.dtypes.items() if kind.kind == "O"]
    table = table.assign(**{name: table[name].map(_as_text) for name in texts})
    # A spreadsheet may split at a semicolon or a tab, and so start a cell in the middle of a text.
    words = (*table.columns, *(word for name in texts for word in table[name]))
    splits = any(isinstance(word, str) and re.search(r"[;,\t\r]", word) for word in words)
    table.rename(columns=_as_text).to_csv(
        file,
        sep=separator,
        index=False,
        lineterminator="\n",
        quoting=csv.QUOTE_NONNUMERIC if splits else csv.QUOTE_MINIMAL,
        errors="backslashreplace",
    )


def _as_text(cell: Any) -> Any:
    """With a leading apostrophe, a spreadsheet shows a formula instead of running it."""
    if isinstance(cell, list):  # A set of classes.
        return json.dumps(cell, ensure_ascii=False)
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky and len(cell) > 1 else cell


def prediction_columns(task: str, names: Sequence[Any]) -> list[str]:
    """`names` are the class labels, or the regression targets."""
    if task == "classification":
        return ["prediction", *(f"probability_{name}" for name in names), "disagreement"]
    return [*for_each_target("prediction", names), *for_each_target("disagreement", names)]


def for_each_target(column: str, targets: Sequence[Any]) -> list[str]:
    return [column] if len(targets) == 1 else [f"{column}_{name}" for name in targets]
