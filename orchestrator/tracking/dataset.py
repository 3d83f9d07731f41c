"""Describes a run's data to MLflow: where it lies and its fingerprint, but none of its rows."""

import json
from pathlib import PurePosixPath
from typing import Any

from analysis.io.redaction import redact
from members.data.settings import DataSettings, local_path
from members.references import is_reference

_DIGEST_LENGTH, _LONGEST_NAME = 32, 250


def dataset_input(data: DataSettings, fingerprint: str) -> Any:
    """Runs share a dataset in MLflow if they have the same examples in the same splits."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    place = redact(data.source)
    source: dict[str, Any]
    if "://" in place:
        kind, source = place.partition("://")[0], {"uri": place}
    elif local_path(place) and not is_reference(place):
        kind, source = "local", {"uri": place}
    else:
        kind, source = "code", {"tags": {"data.source": place}}
    name = (PurePosixPath(place.partition("?")[0]).name or place)[:_LONGEST_NAME]
    dataset = Dataset(name, fingerprint[:_DIGEST_LENGTH], kind, json.dumps(source))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
