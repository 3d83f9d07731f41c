"""The trials' data, loaded once for each distinct `data:` section."""

from typing import Any

import numpy as np

from analysis.io.errors import InputError
from analysis.sweep.labels import describe
from analysis.sweep.stored import DIVERSITY, L2, SIZE
from members.data.loading import Data
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.sweep.space import Space
from orchestrator.training.defaults import load_for
from orchestrator.training.pinned import Pins, pins_of
from orchestrator.training.spec import make_spec
from orchestrator.training.start_from import check_keeps_members

# No value of these that the schema accepts can make a model or the data unusable.
_HARMLESS = (SIZE, DIVERSITY, L2, "train.lr", "train.epochs", "train.momentum")
_MOST_CHECKS = 50


class DatasetCache:
    """Refuses a sweep, before it starts, whose models cannot be built."""

    def __init__(self, space: Space, config: Config, data: Data, source: Any) -> None:
        if not len(data.splits["validation"]):
            raise ConfigError("A sweep chooses on validation data. Raise data.validation.")
        self._first, self._source = data, source
        self._loaded = {_key(config): data}
        self.pins: Pins = {}
        distinct = {
            repr([value for key, value in point.items() if key not in _HARMLESS]): point
            for point in space.extremes
        }
        # The smallest size is the one that may leave out members of a run that they start from.
        smallest = min(space.extremes, key=lambda point: point.get(SIZE, 0))
        points = list(distinct.values())[:_MOST_CHECKS]
        if config.ensemble.start_from is not None:
            points.append(smallest)
        for point in points:
            try:
                trial = space.config_at(point)
                check_keeps_members(trial)
                # What fails in a training step fails only its own trial.
                make_spec(trial, self.data(trial), train_a_step=False)
                self.pins |= pins_of(trial, self.data(trial))
            except (ConfigError, InputError) as error:
                raise ConfigError(f"At {describe(point, space.keys)}: {error}") from None

    def data(self, config: Config) -> Data:
        key = _key(config)
        if key not in self._loaded:
            rules = self._first.preprocessor
            data = load_for(
                config,
                self._source,
                legacy=rules.legacy,
                released=rules.released,
                on_disk=self._first.is_from_disk,
            )
            for name, split in data.splits.items():
                first = self._first.splits[name]
                same_rows = np.array_equal(split.rows, first.rows)
                if not (same_rows and np.array_equal(split.targets, first.targets)):
                    raise InputError(f"The {name} examples change, but all trials share one split.")
            self._loaded[key] = data
        return self._loaded[key]


def _key(config: Config) -> tuple[str, bool, str]:
    kinds = config.absolute().ensemble.kinds()
    backbones = [(k.backbone, k.backbone_args, k.finetune == "head") for k in kinds]
    uses = repr(backbones) if any(kind.backbone for kind in kinds) else ""
    weights = repr([kind.weights for kind in kinds if kind.weights])  # They have seen examples.
    files = repr(config.absolute().ensemble.tree_files)
    return config.data.model_dump_json(), config.prefers_tabular, uses + weights + files
