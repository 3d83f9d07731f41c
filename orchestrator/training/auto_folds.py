"""What `ensemble.folds=auto` means for the data (docs/tables.md)."""

import math

import numpy as np

from members.data.loading import Data
from orchestrator.config.schema import AUTO_FOLDS, AUTO_SIZE, MAX_MEMBERS, Config
from orchestrator.errors import ConfigError

# Beyond these, folds would take many minutes. Each class or target has trees of its own.
_MOST_ROWS, _MOST_OUTPUTS, _MOST_FEATURES = 20_000, 100_000, 5_000_000
_LEAST_ROWS_OR_GROUPS, _LEAST_SECONDS = 50, 60


def suits_folds(config: Config, data: Data) -> bool:
    """Whether it is a small table, whose validation rows may as well be trained on."""
    ensemble, limit = config.ensemble, config.train.time_limit
    if not data.is_table or data.is_from_disk or ensemble.size * AUTO_FOLDS > MAX_MEMBERS:
        return False
    if limit is not None and limit < _LEAST_SECONDS:
        return False
    if ensemble.tree_files or any(kind.weights for kind in ensemble.kinds()):
        return False  # They have likely seen the training rows, which would then validate.
    if config.data.time is not None or data.has_own_validation:
        return False
    if not all(map(len, data.splits.values())):
        return False  # Explanations and drift need rows that no member has trained on.
    parts = data.splits["train"], data.splits["validation"]
    rows = sum(map(len, parts))
    units = sum(len(part if part.groups is None else np.unique(part.groups)) for part in parts)
    return (
        units >= _LEAST_ROWS_OR_GROUPS
        and rows <= _MOST_ROWS
        and rows * data.info.outputs <= _MOST_OUTPUTS
        and rows * math.prod(data.info.input_shape) <= _MOST_FEATURES
    )


def with_folds_of(config: Config, data: Data) -> Config:
    """The config with the folds that its data was cut into, in place of `auto`."""
    if config.ensemble.folds != "auto":
        return config
    config = config.model_copy(deep=True)
    ensemble = config.ensemble
    ensemble.folds = None if data.folds is None else data.fold_count
    if ensemble.folds and "size" not in ensemble.model_fields_set:
        ensemble.size = max(AUTO_SIZE, len(data.trained) // data.fold_count)
    try:
        config.check_member_count()
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return config
