"""Analyses a sweep's folder, and holds the outcome."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.parquet as pq

from analysis.io.atomic import replacing, replacing_together, write_text
from analysis.io.run_folder import (
    CONFIG_FILE,
    POINTS_TABLE,
    REPORT_FILE,
    SWEEP_FILE,
    TRIALS_DIR,
    TRIALS_TABLE,
    read_record,
)
from analysis.options import Options
from analysis.pipeline import analyze_source
from analysis.report.tables import Table
from analysis.result import Analysis
from analysis.sources.source import open_run
from analysis.sweep import tables
from analysis.sweep.labels import describe
from analysis.sweep.results import Row, SweepResults, compute_results
from analysis.sweep.stored import read_sweep
from analysis.sweep.verdict import find_warnings, verdict

if TYPE_CHECKING:
    import pandas as pd

_FROM_BEST_TRIAL = (
    "certificates",
    "lead_certificate",
    "certificates_withheld",
    "repeats",
    "predictors",
)


class SweepAnalysis(Analysis):
    """The results. Each key of `to_dict()` is also an attribute, such as `result.verdict`."""

    def __init__(self, results: SweepResults, best: Analysis, config: str) -> None:
        risk = best.verdict["risk"]
        if best.lead_certificate and len(results.seeds) > 1:
            risk += f" That is {results.best_trial}, the winner's best seed on validation."
        warnings = find_warnings(results)
        warnings += [each for each in best.warnings if each["code"] == "training_data"]
        values: dict[str, Any] = {key: getattr(best, key) for key in _FROM_BEST_TRIAL}
        values |= {"verdict": verdict(results, risk), "warnings": warnings}
        super().__init__(results.to_dict() | values)
        self.results, self._config = results, config

    def trials_table(self) -> "pd.DataFrame":
        """A row per trial, as in trials.parquet."""
        return tables.as_columns(self.results.trials).to_pandas()

    def points_table(self) -> "pd.DataFrame":
        """A row per point, with means and intervals over seeds, as in points.parquet."""
        return tables.as_columns(list(tables.point_rows(self.results))).to_pandas()

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        from analysis.sweep.report import report_page  # Matplotlib is slow to import.

        warnings = [warning["message"] for warning in self.warnings]
        return write_text(path, report_page(self.results, self.verdict, warnings, self._config))

    def save(self, folder: Path) -> None:
        with replacing_together(folder) as staging:
            self.write_json(staging / SWEEP_FILE)
            write_table(staging / TRIALS_TABLE, self.results.trials)
            write_table(staging / POINTS_TABLE, list(tables.point_rows(self.results)))
            self.write_report(staging / REPORT_FILE)

    def _summary(self) -> tuple[str, Table]:
        winner = describe(self.results.point(self.results.winner).settings, self.results.keys)
        return f"Winner: {winner}", tables.ranking(self.results, most=10)


def analyze_sweep(folder: Path, options: Options) -> SweepAnalysis:
    results = read_results(folder)
    best = open_run(folder / TRIALS_DIR / results.best_trial, results.split)
    return SweepAnalysis(results, analyze_source(best, options), config_text(folder))


def read_results(folder: Path, status: str | None = None) -> SweepResults:
    """`status` replaces the stored one: a sweep is marked as finished only after its analysis."""
    record = read_record(folder)
    name, status = str(record.get("name", folder.name)), status or str(record.get("status"))
    return compute_results(read_sweep(folder), name, status)


def config_text(folder: Path) -> str:
    config = folder / CONFIG_FILE
    return config.read_text("utf-8", "replace") if config.is_file() else ""


def write_table(path: Path, rows: list[Row]) -> None:
    with replacing(path) as partial:
        pq.write_table(tables.as_columns(rows), partial)
