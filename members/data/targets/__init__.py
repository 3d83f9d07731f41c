"""Turns the user's target columns into arrays, with one `TargetType` for each data.task."""

from members.data.targets.base import MAX_CLASSES, Targets
from members.data.targets.reading import (
    TARGET_TYPES,
    known_targets,
    match_targets,
    names_in,
    read_targets,
)

__all__ = [
    "MAX_CLASSES",
    "TARGET_TYPES",
    "Targets",
    "known_targets",
    "match_targets",
    "names_in",
    "read_targets",
]
