"""What `analyze` returns."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from analysis.io.atomic import write_text
from analysis.io.errors import InputError
from analysis.io.text import counted
from analysis.predictor import Predictor
from analysis.verdict import headline


class Analysis:
    """The results. Each key of `to_dict()` is also an attribute, such as `result.losses`."""

    def __init__(
        self, facts: dict[str, Any], history: list[dict[str, Any]], run: dict[str, Any]
    ) -> None:
        self._facts, self._history, self._run = facts, history, run

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._facts:
            raise AttributeError(f"An Analysis has no {key!r}.")
        return self._facts[key]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._facts]

    def to_dict(self) -> dict[str, Any]:
        """The object that `ensemblage analyze --json` prints."""
        return copy.deepcopy(self._facts)

    def to_json(self) -> str:
        return json.dumps(self._facts, indent=1, allow_nan=False, default=str)

    def predictor(self, name: str = "uniform") -> Predictor:
        """The predictor that a certificate or decision calls `name`."""
        if name not in self.predictors:
            raise InputError(
                f"There is no predictor {name!r}. There are: {', '.join(self.predictors)}."
            )
        return Predictor(**self.predictors[name])

    def write_json(self, path: str | os.PathLike[str]) -> Path:
        return write_text(path, self.to_json() + "\n")

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        """Writes one self-contained HTML page."""
        from analysis.report.ensemble import report_page  # Matplotlib is slow to import.

        return write_text(path, report_page(self._facts, self._history, self._run))

    def __repr__(self) -> str:
        facts = self._facts
        lines = [f"Analysis of {counted(facts['size'], 'member')}. {headline(facts)}."]
        lines += facts["verdict"].values()
        lines += [f"Warning: {warning['message']}" for warning in facts["warnings"]]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from analysis.report.page import render
        from analysis.tables import decomposition

        facts = self._facts
        return render(
            "notebook.html", facts=facts, headline=headline(facts), table=decomposition(facts)
        )
