"""Analyses a run folder and leaves the results in it."""

import os
from pathlib import Path
from typing import Any

from analysis.api import analyze
from analysis.io.errors import InputError
from analysis.predictor import ANALYSIS_FILE
from analysis.result import Analysis
from analysis.sources.source import stored_splits


def analyze_run(folder: str | os.PathLike[str], report: bool = True, **options: Any) -> Analysis:
    """Writes analysis.json and report.html, on test, or else on validation, or else on train.

    `options` are those of `analysis.analyze`.
    """
    folder = Path(folder)
    splits = stored_splits(folder)
    if not splits:
        raise InputError(f"{folder} is not the folder of a finished run: it has no predictions.")
    result = analyze(folder, splits[-1], **options)
    result.write_json(folder / ANALYSIS_FILE)
    if report:
        result.write_report(folder / "report.html")
    return result
