"""Decomposes, certifies and explains an ensemble from its stored predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.api import analyze
    from analysis.result import Analysis

__all__ = ["Analysis", "analyze"]
_HOMES = {"Analysis": "analysis.result", "analyze": "analysis.api"}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line can import analysis.io.errors without NumPy.
    if name not in _HOMES:
        raise AttributeError(f"module 'analysis' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
