"""Analyses a sweep folder, and holds what came of it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.parquet as pq

from analysis.io.atomic import replacing, write_text
from analysis.options import Options
from analysis.pipeline import analyze_source
from analysis.result import Analysis
from analysis.sources.source import open_run
from analysis.sweep import tables
from analysis.sweep.facts import Facts, gather, point_of
from analysis.sweep.labels import describe
from analysis.sweep.stored import SWEEP_FILE, read_sweep
from analysis.sweep.verdict import find_warnings, verdict

if TYPE_CHECKING:
    import pandas as pd


class SweepAnalysis(Analysis):
    """The results. Each key of `to_dict()` is also an attribute, such as `result.verdict`."""

    def __init__(self, facts: Facts, config: str) -> None:
        super().__init__(facts)
        self._config = config

    def trials_table(self) -> "pd.DataFrame":
        """A row per trial, as in trials.parquet."""
        return tables.as_columns(self._json["trials"]).to_pandas()

    def points_table(self) -> "pd.DataFrame":
        """A row per point, with means and intervals over seeds, as in points.parquet."""
        return tables.as_columns(list(tables.point_rows(self._json))).to_pandas()

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        from analysis.sweep.report import report_page  # Matplotlib is slow to import.

        return write_text(path, report_page(self._json, self._config))

    def save(self, folder: Path) -> None:
        self.write_json(folder / SWEEP_FILE)
        write_table(folder / "trials.parquet", self._json["trials"])
        write_table(folder / "points.parquet", list(tables.point_rows(self._json)))
        self.write_report(folder / "report.html")

    def __repr__(self) -> str:
        warnings = [f"Warning: {warning['message']}" for warning in self._json["warnings"]]
        return "\n".join([*self._json["verdict"].values(), *warnings])

    def _repr_html_(self) -> str:
        from analysis.report.page import render

        facts = self._json
        winner = describe(point_of(facts, facts["winner"])["settings"], facts["keys"])
        table = tables.ranking(facts, most=10)
        return render("notebook.html", facts=facts, headline=f"Winner: {winner}", table=table)


def analyze_sweep(folder: Path, options: Options, concluding: bool = False) -> SweepAnalysis:
    """`concluding`: the sweep has ended, and only waits for this analysis to say so."""
    facts = gather(read_sweep(folder))
    if concluding:
        facts["status"] = "finished"
    best = analyze_source(
        open_run(folder / "trials" / facts["best_trial"], facts["split"]), options
    )
    for key in (
        "certificates",
        "lead_certificate",
        "certificates_withheld",
        "repeats",
        "predictors",
    ):
        facts[key] = getattr(best, key)
    risk = best.verdict["risk"]
    if best.lead_certificate and len(facts["seeds"]) > 1:
        risk += f" That is {facts['best_trial']}, the winner's best seed on validation."
    facts["verdict"] = verdict(facts, risk)
    facts["warnings"] = find_warnings(facts)
    facts["warnings"] += [each for each in best.warnings if each["code"] == "training_data"]
    config = folder / "config.yaml"
    return SweepAnalysis(facts, config.read_text("utf-8", "replace") if config.is_file() else "")


def write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as partial:
        pq.write_table(tables.as_columns(rows), partial)
