"""`ensemblage.predict`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from analysis.predictor import Predictor
from orchestrator.predict.ensemble import Source, load
from orchestrator.predict.model import Models


def predict(
    source: Source,
    inputs: Any,
    predictor: str | Predictor = "uniform",
    *,
    keep: Sequence[str] = (),
    coverage: float | None = None,
    uncertainty: bool = False,
    abstain: float | None = None,
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> pd.DataFrame:
    """Does what `ensemblage predict` does: `load`, then `Ensemble.predict`."""
    ensemble = load(
        source, models=models, device=device, tracking_uri=tracking_uri, trust_code=trust_code
    )
    return ensemble.predict(
        inputs, predictor, keep=keep, coverage=coverage, uncertainty=uncertainty, abstain=abstain
    )
