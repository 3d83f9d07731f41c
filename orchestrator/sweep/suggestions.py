"""Asks Optuna for the next point. Its study is rebuilt each time, so a resume loses nothing."""

import math
import statistics
from typing import Any

from analysis.sweep.stored import MEASURE, Settings, Trial
from orchestrator.errors import ConfigError
from orchestrator.sweep.space import Space

_TRIES = 50


def random_points(space: Space) -> int:
    """How many of the first suggestions depend on no result."""
    return min(10, max(2, space.sweep.sample_count // 3))


def suggest(space: Space, tried: list[list[Trial]]) -> Settings | None:
    """A new point, given the trials so far. None if only known or invalid ones turn up."""
    import optuna
    from optuna.samplers import RandomSampler, TPESampler

    distributions = {key: _distribution(space, key) for key in space.keys}
    seed = (space.seeds[0] * 100_003 + len(tried)) % 2**32
    warm_up = random_points(space)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(sampler=TPESampler(seed=seed, n_startup_trials=warm_up))
        study.add_trials(_as_optuna_trial(space, each, distributions) for each in tried)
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
                point = space.point(values)
            except ConfigError:
                continue
            if all(point != each[0].settings for each in tried):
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


def _as_optuna_trial(space: Space, trials: list[Trial], distributions: dict[str, Any]) -> Any:
    from optuna.trial import TrialState, create_trial

    first, params = trials[0], {}
    for key, given in space.dimensions.items():
        if key == MEASURE and key not in first.settings:
            continue
        value = first.settings[key]
        if not isinstance(given, list):
            params[key] = value
        elif value in given:
            params[key] = given.index(value)
    known: dict[str, Any] = {
        "params": params,
        "distributions": {key: distributions[key] for key in params},
    }
    # TPE ranks pruned trials below finished ones, by how far they came. Failed ones it ignores.
    if any(trial.status == "failed" for trial in trials):
        return create_trial(state=TrialState.PRUNED, intermediate_values={0: math.inf}, **known)
    if first.status == "stopped":
        reached = {first.epochs or 0: first.loss or 0}
        return create_trial(state=TrialState.PRUNED, intermediate_values=reached, **known)
    if losses := [trial.loss or 0 for trial in trials if trial.status == "finished"]:
        return create_trial(value=statistics.fmean(losses), **known)
    return create_trial(state=TrialState.RUNNING, **known)
