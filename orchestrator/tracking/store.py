"""Opens an MLflow store and its experiment for logging."""

import logging
from contextlib import nullcontext
from typing import Any

from filelock import FileLock

from analysis.io.mlflow_store import import_mlflow, open_client
from orchestrator.tracking.target import TrackingTarget


def open_store(target: TrackingTarget, verbose: bool = False) -> tuple[Any, str]:
    """An MlflowClient, and the id of the experiment, which is created if need be."""
    mlflow = import_mlflow()
    if not verbose:
        logging.disable(logging.WARNING)
    database = target.database
    if database is not None:
        database.parent.mkdir(parents=True, exist_ok=True)
    # MLflow creates its tables without a lock, which two runs starting together would race for.
    with nullcontext() if database is None else FileLock(f"{database}.lock"):
        # Artifacts behind a tracking server are found through the process-wide URI.
        mlflow.set_tracking_uri(target.uri)
        client = open_client(target.uri)
        return client, _experiment_id(client, target)


def _experiment_id(client: Any, target: TrackingTarget) -> str:
    from mlflow.exceptions import MlflowException

    name, database = target.experiment, target.database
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
