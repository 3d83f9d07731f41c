"""Trains neural-network ensembles on Ray, and tells how good they are and why."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis import analyze
    from ensemblage.estimators import EnsembleClassifier, EnsembleRegressor
    from orchestrator.drift import drift
    from orchestrator.evaluate import evaluate
    from orchestrator.explain import explain
    from orchestrator.export.api import export
    from orchestrator.predict import load, predict
    from orchestrator.sweep.api import sweep
    from orchestrator.train import train

__all__ = [
    "EnsembleClassifier",
    "EnsembleRegressor",
    "analyze",
    "drift",
    "evaluate",
    "explain",
    "export",
    "load",
    "predict",
    "sweep",
    "train",
]
_HOMES = {
    "EnsembleClassifier": "ensemblage.estimators",
    "EnsembleRegressor": "ensemblage.estimators",
    "analyze": "analysis",
    "drift": "orchestrator.drift",
    "evaluate": "orchestrator.evaluate",
    "explain": "orchestrator.explain",
    "export": "orchestrator.export.api",
    "load": "orchestrator.predict",
    "predict": "orchestrator.predict",
    "sweep": "orchestrator.sweep.api",
    "train": "orchestrator.train",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line answers without importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'ensemblage' has no attribute {name!r}")
    _refuse_shadows()
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


def _refuse_shadows() -> None:
    for package in ("analysis", "members", "orchestrator"):
        found = importlib.util.find_spec(package)
        ours = Path(__file__).resolve().parents[1] / package
        if found and found.origin and Path(found.origin).resolve().parent != ours:
            raise ImportError(
                f"{found.origin} hides Ensemblage's own package '{package}'. Rename it, or use "
                "the ensemblage command, which it does not disturb."
            )
