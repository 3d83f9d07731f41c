"""The options that shape a run's predictors. Once saved, they stand until others are given."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError
from analysis.io.run_folder import ANALYSIS_FILE
from analysis.options import Options
from analysis.predictions import Predictions

# Giving one of a group replaces all of it.
_GROUPS = (("metric", "costs"), ("positive",), ("target_range",), ("floor",), ("tolerance",))


def options_to_save(options: Options, names: list[Any]) -> dict[str, Any]:
    """Those that are set, as JSON."""
    saved = {
        "metric": options.metric,
        "costs": _numbers(options.costs),
        "positive": None if options.positive is None else names[options.positive_class(names)],
        "target_range": _numbers(options.target_range),
        "floor": None if options.floor is None else float(options.floor),
        "tolerance": None if options.tolerance is None else float(options.tolerance),
    }
    return {name: value for name, value in saved.items() if value is not None}


def read_saved_options(folder: Path) -> dict[str, Any] | None:
    """From a run's or a model's analysis.json. None if it does not tell, as when it is damaged."""
    try:
        analysis = json.loads((folder / ANALYSIS_FILE).read_bytes())
        return dict(analysis["options"]) if "options" in analysis else _from_figures(analysis)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def with_saved_options(
    options: Options, saved: dict[str, Any] | None, predictions: Predictions
) -> tuple[Options, list[str]]:
    """Fills in what `options` leave open. Also gives a note on each that no longer fits."""
    notes = []
    for group in _GROUPS:
        values = {name: saved[name] for name in group if saved and name in saved}
        if not values or any(getattr(options, name) is not None for name in group):
            continue
        try:
            Options(**values).check(predictions)
        except (InputError, TypeError) as error:
            notes.append(f"The run's saved {' and '.join(values)} cannot be kept. {error}")
        else:
            options = replace(options, **values)
    return options, notes


def _from_figures(analysis: dict[str, Any]) -> dict[str, Any]:
    """Of an analysis that was written before its options were."""
    saved = {}
    if clipped := analysis["predictors"].get("uniform_clipped"):
        saved["target_range"] = clipped["clip"]
    elif threshold := analysis.get("threshold"):
        goal = "costs" if threshold["costs"] else "metric"
        saved = {goal: threshold[goal], "positive": threshold["positive"]}
    if decisions := analysis.get("decisions"):
        saved["tolerance"] = decisions["subset"]["tolerance"]
    return saved


def _numbers(pair: tuple[float, float] | None) -> list[float] | None:
    return None if pair is None else list(map(float, pair))
