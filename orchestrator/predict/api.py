"""`ensemblage.predict`."""

import os
from collections.abc import Sequence
from typing import Any

from analysis.predictor import Predictor
from orchestrator.predict.chunks import Request
from orchestrator.predict.ensemble import Source, load
from orchestrator.predict.model import Models
from orchestrator.predict.streaming import Execution


def predict(
    source: Source,
    inputs: Any,
    predictor: str | Predictor | None = None,
    *,
    keep: Sequence[str] = (),
    coverage: float | None = None,
    uncertainty: bool = False,
    abstain: float | None = None,
    per: str | None = None,
    reasons: int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    workers: int | None = None,
    address: str | None = None,
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> Any:
    """Does what `ensemblage predict` does: `load`, then `Ensemble.predict`.

    With `workers`, only they need the `device`.
    """
    request = Request(
        predictor=predictor,
        keep=keep,
        coverage=coverage,
        uncertainty=uncertainty,
        abstain=abstain,
        per=per,
        reasons=reasons,
    )
    here = "cpu" if workers else device
    ensemble = load(
        source, models=models, device=here, tracking_uri=tracking_uri, trust_code=trust_code
    )
    return ensemble.run(inputs, request, Execution(out, resume, workers, address, device))
