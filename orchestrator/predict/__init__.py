"""Loads a trained ensemble, and applies it to new inputs."""

from orchestrator.predict.api import predict
from orchestrator.predict.ensemble import Ensemble, load
from orchestrator.predict.model import Models

__all__ = ["Ensemble", "Models", "load", "predict"]
