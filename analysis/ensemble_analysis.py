"""What `analyze` returns for one ensemble."""

import os
from pathlib import Path
from warnings import warn

import numpy as np

from analysis.io.atomic import write_text
from analysis.io.errors import InputError
from analysis.report import task_tables
from analysis.report.summary import headline, subject
from analysis.report.tables import Table
from analysis.report.verdict import verdict
from analysis.result import Analysis
from analysis.schema import Results, to_json
from analysis.sources.source import Source
from analysis.uncertainty.calibration import NOT_CALIBRATED


class EnsembleAnalysis(Analysis):
    """The analysis of one ensemble, whose `results` hold the figures of the JSON, typed."""

    def __init__(self, results: Results, warnings: list[dict[str, str]], source: Source) -> None:
        super().__init__(to_json(results) | {"warnings": warnings, "verdict": verdict(results)})
        self.results, self._history, self._run = results, source.history, source.run
        self.explanation = source.explanation

    def assess(
        self,
        outputs: np.ndarray,
        *,
        coverage: float | None = None,
        uncertainty: bool = False,
        abstain: float | None = None,
        per: str | None = None,
    ) -> dict[str, np.ndarray]:
        """The columns that `predict` adds for these options, from new outputs of the members.

        `outputs` are [M, N, C] log-probabilities, or else of the kind that was analysed.
        `set` comes as [N, C] booleans, and what is given for each target as [N, D].
        With `per="class"`, the coverage holds in each class.
        """
        if (calibration := self.results.calibration) is None:
            raise InputError(NOT_CALIBRATED)
        calibration.check(coverage, abstain)
        size = len(self.predictor().weights)
        outputs = self.results.task.read_new(np.asarray(outputs), self.names, size)
        quantiles = None
        if per is not None:
            groups = calibration.per(per, coverage)
            if groups.column is not None:
                raise InputError("Outputs alone have no columns. For per=COLUMN, use predict.")
            quantiles = groups.for_rows(None)
            if groups.warning:
                warn(groups.warning, stacklevel=2)
        return calibration.assess(outputs, None, coverage, uncertainty, abstain, quantiles)

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        from analysis.report.ensemble import report_page  # Matplotlib is slow to import.

        page = report_page(self.results, self.explanation, self.warnings, self._history, self._run)
        return write_text(path, page)

    def _summary(self) -> tuple[str, Table]:
        results = self.results
        return f"{subject(results)}. {headline(results)}.", task_tables.quality(results)
