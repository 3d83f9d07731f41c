"""The script that MLflow copies into a model and runs to load it."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class ServedEnsemble(PythonModel):
    def load_context(self, context: Any) -> None:
        _import_packages()
        import torch

        from orchestrator.predict import load

        # As in MLflow's own pytorch flavor.
        device = os.environ.get("MLFLOW_DEFAULT_PREDICTION_DEVICE")
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.ensemble = load(context.artifacts["run"], device=device)

    # The input may be arrays too, but MLflow warns of any wider hint on every load.
    def predict(
        self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None
    ) -> Any:
        from orchestrator.predict.serving import answer

        try:
            return answer(self.ensemble, model_input, params or {})
        except ValueError as error:  # A server then answers 400, with the cause.
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _import_packages() -> None:
    """From an installed Ensemblage, so that a process never mixes two; else from the model."""
    found = importlib.util.find_spec("ensemblage")
    if found is not None and found.origin is not None:
        root = str(Path(found.origin).parents[1])
    else:
        root = str(Path(__file__).parent / "code" / "ensemblage.zip")
    # In front, since a server searches its working folder, which may hold an analysis.py.
    sys.path.insert(0, root)
    try:
        for package in ("analysis", "members", "orchestrator"):
            importlib.import_module(package)
    finally:
        sys.path.remove(root)


set_model(ServedEnsemble())
