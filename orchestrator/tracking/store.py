"""Opens an MLflow store, quietly and with short timeouts."""

import logging
import os
import sqlite3
from contextlib import closing, nullcontext
from typing import Any

from filelock import FileLock

from orchestrator.tracking.target import TrackingTarget

# MLflow reads these on import. With its own retries, a dead server blocks for four minutes.
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def import_mlflow() -> Any:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow

    return mlflow


def open_store(destination: TrackingTarget, verbose: bool = False) -> tuple[Any, str]:
    """An MlflowClient, and the id of the experiment, which is created if need be."""
    mlflow = import_mlflow()
    if not verbose:
        logging.disable(logging.WARNING)
    database = destination.database
    if database is not None:
        database.parent.mkdir(parents=True, exist_ok=True)
    # MLflow creates its tables without a lock, which two runs starting together would race for.
    with nullcontext() if database is None else FileLock(f"{database}.lock"):
        if database is not None:
            # MLflow would retry a file that cannot be opened for minutes.
            with closing(sqlite3.connect(database, timeout=20)) as connection:
                connection.execute("PRAGMA schema_version")
        # Artifacts behind a tracking server are found through the process-wide URI.
        mlflow.set_tracking_uri(destination.uri)
        client = mlflow.MlflowClient(destination.uri)
        return client, _experiment_id(client, destination)


def _experiment_id(client: Any, destination: TrackingTarget) -> str:
    from mlflow.exceptions import MlflowException

    name, database = destination.experiment, destination.database
    if client.get_experiment_by_name(name) is None:
        # Left to itself, MLflow puts artifacts under whichever folder it was first run in.
        artifacts = database and (database.parent / "mlartifacts").as_uri()
        try:
            client.create_experiment(name, artifact_location=artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        raise MlflowException(f"the experiment '{name}' is deleted; restore it or name another")
    return str(experiment.experiment_id)
