"""Finds and opens an MLflow store. MLflow is imported only on demand."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from analysis.io.redaction import redact
from analysis.io.uris import is_uri

RUN_SCHEME, MODEL_SCHEME = "runs:/", "models:/"
_SQLITE = "sqlite:///"
# MLflow reads these on import. With its own retries, a dead server blocks for four minutes.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
}


def in_mlflow(source: str) -> bool:
    """Whether it names an MLflow run or a registered model."""
    return source.startswith((RUN_SCHEME, MODEL_SCHEME))


def is_server(uri: str) -> bool:
    """Whether a tracking URI means the same on every machine. SageMaker's is an ARN."""
    is_file = uri.startswith(("sqlite:", "file:"))
    return uri == "databricks" or uri.startswith("arn:") or (is_uri(uri) and not is_file)


def resolve_uri(named: str | None, absolute: Callable[[Path], Path] = Path.resolve) -> str:
    """The named store, else MLFLOW_TRACKING_URI, else ./mlflow.db.

    A SQLite file becomes absolute, since MLflow keeps a store open by its URI.
    """
    uri = named or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
    if (file := sqlite_file(uri)) is None:
        return uri
    path = str(absolute(file)).replace("%", "%25").replace("?", "%3F")
    return _SQLITE + path + "".join(uri.partition("?")[1:])


def sqlite_file(uri: str) -> Path | None:
    """The file that a URI names, or None if it is of another kind."""
    if not uri.startswith(_SQLITE):
        return None
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0]))


def import_mlflow() -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow

    return mlflow


def open_client(uri: str) -> Any:
    """Opens an MlflowClient."""
    if (file := sqlite_file(uri)) is not None:
        # MLflow would retry a file that cannot be opened for minutes.
        with closing(sqlite3.connect(file, timeout=20)) as connection:
            connection.execute("PRAGMA schema_version")
    return import_mlflow().MlflowClient(uri)


def describe_error(error: BaseException) -> str:
    """One short line about a store's error, without passwords."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        top = error.name.partition(".")[0]
        known = {
            "azure": "azure-storage-blob",
            "botocore": "boto3",
            "google": "google-cloud-storage",
        }
        return f"the package {known.get(top, top)} is not installed."
    return redact(" ".join(str(error).split()))[:300] or type(error).__name__
