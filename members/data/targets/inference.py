"""Tells the task from the targets, where data.task does not."""

import re

import numpy as np
import pyarrow.compute as pc

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import listed, quoted
from members.data.raw_split import RawSplit
from members.data.tabular.numbers import is_code, word_units
from members.data.targets.base import MANY_VALUES, MAX_CLASSES
from members.specs import TaskName

_CLASS_COLUMN = re.compile(r"(?i)(^|[_ ])(labels?|class|category|digit)([_ ]?id)?$")


def infer_task(raw: RawSplit, diagnostics: Diagnostics, released: bool) -> TaskName:
    """With `released`, as preprocessing format 2 did."""
    task, names = _by_values(raw), list(raw.targets.columns)
    if task == "regression" and len(names) == 1 and not released:
        return _unless_codes(raw.targets, names[0], diagnostics)
    return task


def _by_values(raw: RawSplit) -> TaskName:
    table = raw.targets
    if len(table.columns) > 1:
        return "regression"
    (name,) = table.columns
    if raw.classes is not None or name in table.categorical:
        return "classification"
    values = table.numbers(name)
    distinct = np.unique(values[np.isfinite(values)])
    if len(invalid := table.invalid_rows(name)):
        # A few words among many numbers are slips, which reading them as numbers will name.
        slips = len(distinct) > MANY_VALUES and len(invalid) < len(table) / 2
        return "regression" if slips or np.any(distinct % 1) else "classification"
    if word_units(table, name) and len(distinct) <= min(MANY_VALUES, len(table) / 2):
        return "classification"  # Such as 3 months, 6 months.
    if np.any(distinct % 1):
        return "regression"
    from_zero = np.array_equal(distinct, np.arange(len(distinct)))
    repeated = len(distinct) <= len(table) / 2
    if len(distinct) <= 2 or (repeated and (_CLASS_COLUMN.search(name) or is_code(table, name))):
        return "classification"
    if from_zero and repeated and (len(distinct) <= MANY_VALUES or raw.integer_labels()):
        return "classification"
    if len(distinct) > MANY_VALUES or not repeated:
        return "regression"
    raise InputError(
        f"The target {quoted(name)} holds {len(distinct)} whole numbers from {distinct[0]:.0f} to "
        f"{distinct[-1]:.0f}, which may be classes or amounts. Set data.task to classification "
        "or regression."
    )


def _unless_codes(table: Table, name: str, diagnostics: Diagnostics) -> TaskName:
    """Regression, unless the numbers are text that may be codes, such as 250.01 and 038.9."""
    if not table.is_text(name):
        return "regression"
    words = table.coded(name)[0].drop_null().unique()
    padded = words.filter(pc.match_substring_regex(words, r"^0\d"))
    repeated = len(words) <= min(len(table) / 2, MAX_CLASSES)
    if len(padded) and repeated:
        return "classification"
    if len(padded):
        raise InputError(
            f"The target {quoted(name)} holds {quoted(padded[0].as_py())}, which may be a code or "
            "an amount. Set data.task to classification or regression."
        )
    if table.lines is None and repeated:  # In a text file, all numbers are text.
        diagnostics.warn(
            f"The target {quoted(name)} holds text such as {listed(words.to_pylist()[:2])}, read "
            "as amounts. If they are codes, set data.task to classification."
        )
    return "regression"
