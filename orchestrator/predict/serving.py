"""Answers a request to the MLflow model. Stored models call `answer`, so its arguments stay."""

import threading
import warnings
from typing import Any

import numpy as np
import pandas as pd

from analysis.io.errors import InputError
from members.data.images.cells import refuse_paths
from members.data.multimodal import MultimodalEncoder
from members.data.preprocessing import Prepared
from members.data.tabular.inputs import as_table
from orchestrator.predict.chunks import ChunkPredictor, Request
from orchestrator.predict.ensemble import Ensemble
from orchestrator.storage.prediction_output import to_frame

# Python's warning filters belong to the whole process, and a server has several threads.
_CATCHING = threading.Lock()


def answer(ensemble: Ensemble, inputs: Any, params: dict[str, Any]) -> pd.DataFrame:
    """Like `predict`, for a client that sees no warnings.

    Raises:
        InputError: Also where `predict` would warn that it may have misread a value.
    """
    request = Request(
        predictor=params.get("predictor"),
        coverage=params.get("coverage") or None,  # A param's default cannot be None.
        uncertainty=bool(params.get("uncertainty")),
        abstain=params.get("abstain") or None,
        per=params.get("per") or None,
        reasons=params.get("reasons") or None,
    )
    with _CATCHING, warnings.catch_warnings(record=True, action="always") as caught:
        predictor = ChunkPredictor(ensemble, ensemble.run_analysis, request)
    preprocessor = ensemble.trained.preprocessor
    if isinstance(preprocessor.encoder, MultimodalEncoder) and preprocessor.encoder.images:
        refuse_paths(as_table(inputs), preprocessor.encoder.contents[0])
    prepared = preprocessor.prepare(_with_number_types(inputs))
    if prepared.doubts:
        raise InputError(" ".join(prepared.doubts))
    columns = predictor(prepared)
    if params.get("warnings"):
        of_request = [str(each.message) for each in caught if each.category is UserWarning]
        columns["warnings"] = _by_row(prepared, of_request)
    table = to_frame(columns)
    if isinstance(inputs, pd.DataFrame):
        table.index = inputs.index
    return table


def _with_number_types(inputs: Any) -> Any:
    """The signature lets JSON's numbers pass as objects, so that MLflow cuts off no fraction."""
    if isinstance(inputs, dict):
        return {name: _with_number_types(values) for name, values in inputs.items()}
    if not isinstance(inputs, np.ndarray) or inputs.dtype != object:
        return inputs
    try:
        values = np.array(inputs.tolist())
        return values.astype(np.float64) if values.dtype == object else values  # Null is NaN.
    except (TypeError, ValueError):
        raise InputError("The inputs must be numbers, in one shape for all examples.") from None


def _by_row(prepared: Prepared, of_request: list[str]) -> list[list[str]]:
    found = [list(of_request) for _ in range(len(prepared.split))]
    for warning in prepared.warnings:
        for row in prepared.warned_rows.get(warning, range(len(found))):
            found[row].append(warning)
    return found
