"""The file of `--labels`, for `evaluate` and `explain`."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.io.diagnostics import Diagnostics
from analysis.sources.member_files import read_labels
from analysis.sources.member_table import read_member_table


def read_label_file(place: str | os.PathLike[str]) -> Any:
    """An array; or a DataFrame where several targets have names, by which they are then found."""
    path = Path(place).expanduser()
    values = read_labels(path, None)
    if values.size == len(values) or path.suffix.lower() == ".npy":
        return values
    header = read_member_table(path, only_labels=True, said=Diagnostics()).header
    return values if header is None else pd.DataFrame(values, columns=header)
