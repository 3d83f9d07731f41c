"""Where runs are logged. Imports no MLflow."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.io.mlflow_store import is_server, resolve_uri, sqlite_file
from analysis.io.redaction import redact
from orchestrator.config.schema import TrackingSettings
from orchestrator.errors import ConfigError
from orchestrator.machine import persistent_path


@dataclass(frozen=True)
class TrackingTarget:
    uri: str
    experiment: str
    is_default: bool = False

    @property
    def database(self) -> Path | None:
        """The file of an embedded SQLite store."""
        return sqlite_file(self.uri)

    @property
    def shown(self) -> str:
        return redact(self.uri)

    def continuing(self, record: Mapping[str, Any]) -> "TrackingTarget":
        """The default store lies in the working folder, but a run stays in the one it began in."""
        before = TrackingTarget(record.get("mlflow", {}).get("uri", ""), self.experiment)
        return before if self.is_default and before.database and before.database.exists() else self

    def how_to_open(self, experiment_id: str, run_id: str) -> str:
        if self.uri.startswith(("http://", "https://")):
            return f"{self.shown.rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}"
        if self.uri.startswith(("databricks", "arn:")):
            return f"the experiment '{self.experiment}' in {self.shown}"
        return f"mlflow ui --backend-store-uri {shlex.quote(self.shown)}"


def find_target(settings: TrackingSettings) -> TrackingTarget | None:
    """None if tracking is off."""
    uri = resolve_uri(settings.uri, persistent_path)
    if uri.lower() == "none":
        return None
    if settings.uri and ":/" not in uri and not is_server(uri):
        raise ConfigError(
            f"tracking.uri={redact(uri)} is not a store. "
            "Write http://HOST:PORT, sqlite:///FILE or none."
        )
    named = settings.uri or os.environ.get("MLFLOW_TRACKING_URI")
    return TrackingTarget(uri, settings.experiment, is_default=not named)
