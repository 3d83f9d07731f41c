"""What `analyze` returns."""

import copy
import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from analysis.io.atomic import write_text
from analysis.predictor import Predictor, named_predictor
from analysis.report.tables import Table


class Analysis(ABC):
    """The results. Each key of `to_dict()` is also an attribute, such as `result.losses`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._json = values

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._json:
            raise AttributeError(f"An Analysis has no {key!r}.")
        return self._json[key]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._json]

    def to_dict(self) -> dict[str, Any]:
        """The object that `ensemblage analyze --json` prints."""
        return copy.deepcopy(self._json)

    def to_json(self) -> str:
        return json.dumps(self._json, indent=1, allow_nan=False, default=str)

    def predictor(self, name: str | None = None) -> Predictor:
        """The predictor that a certificate or decision calls `name`, or else the default one."""
        return named_predictor(self._json, name or self._json.get("default_predictor", "uniform"))

    def write_json(self, path: str | os.PathLike[str]) -> Path:
        return write_text(path, self.to_json() + "\n")

    @abstractmethod
    def write_report(self, path: str | os.PathLike[str]) -> Path:
        """Writes one self-contained HTML page."""

    @abstractmethod
    def _summary(self) -> tuple[str, Table]:
        """The headline, and the one table that a notebook shows."""

    def __repr__(self) -> str:
        warnings = [f"Warning: {warning['message']}" for warning in self.warnings]
        return "\n".join([self._summary()[0], *self.verdict.values(), *warnings])

    def _repr_html_(self) -> str:
        from analysis.report.page import render

        headline, table = self._summary()
        return render("notebook.html", result=self._json, headline=headline, table=table)
