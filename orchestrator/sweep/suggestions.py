"""Asks Optuna for the next point. Its study is rebuilt each time, so a resume loses nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from analysis.sweep.stored import MEASURE, Settings
from orchestrator.errors import ConfigError
from orchestrator.sweep.space import Space

_TRIES = 50


@dataclass(frozen=True)
class Tried:
    """`loss` is None while it trains, and infinite if it failed. ASHA sets `stopped_at`."""

    settings: Settings
    loss: float | None
    stopped_at: int | None = None


def suggest(space: Space, tried: Sequence[Tried]) -> dict[str, Any] | None:
    """A new point, or None if only known or invalid ones turn up."""
    import optuna
    from optuna.samplers import RandomSampler, TPESampler

    distributions = {key: _distribution(space, key) for key in space.keys}
    seed = (space.seeds[0] * 100_003 + len(tried)) % 2**32
    warm_up = min(10, max(2, space.sweep.sample_count // 3))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(sampler=TPESampler(seed=seed, n_startup_trials=warm_up))
        study.add_trials(_as_trial(space, each, distributions) for each in tried)
        for attempt in range(_TRIES):
            if attempt == _TRIES // 5:  # Among few values, TPE keeps returning to the best.
                study.sampler = RandomSampler(seed)
            picked = study.ask(distributions).params
            values = {
                key: given[picked[key]]
                if isinstance(given, list)
                else space.rounded(key, picked[key])
                for key, given in space.dimensions.items()
            }
            try:
                point = space.settle(values)
            except ConfigError:
                continue
            if all(point != each.settings for each in tried):
                return point
        return None
    finally:
        optuna.logging.set_verbosity(verbosity)


def _distribution(space: Space, key: str) -> Any:
    from optuna import distributions

    given = space.dimensions[key]
    if isinstance(given, list):
        return distributions.CategoricalDistribution(range(len(given)))
    kind: Any = (
        distributions.IntDistribution if space.is_whole(key) else distributions.FloatDistribution
    )
    return kind(**given)


def _as_trial(space: Space, tried: Tried, distributions: dict[str, Any]) -> Any:
    from optuna.trial import TrialState, create_trial

    params = {}
    for key, given in space.dimensions.items():
        if key == MEASURE and key not in tried.settings:
            continue
        value = tried.settings[key]
        if not isinstance(given, list):
            params[key] = value
        elif value in given:
            params[key] = given.index(value)
    known: dict[str, Any] = {
        "params": params,
        "distributions": {key: distributions[key] for key in params},
    }
    if tried.loss is None:
        return create_trial(state=TrialState.RUNNING, **known)
    if tried.stopped_at is None and tried.loss < math.inf:
        return create_trial(value=tried.loss, **known)
    # TPE ranks these below all that finished, by how far they came. Failed ones it would ignore.
    reached = {tried.stopped_at or 0: tried.loss}
    return create_trial(state=TrialState.PRUNED, intermediate_values=reached, **known)
