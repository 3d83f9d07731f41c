"""Fills in what a config leaves to the data: the model, and that model's way of training."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from members.backbones.loading import fingerprint_with
from members.data.batches import BatchSampler
from members.data.checksums import checksums_of
from members.data.disk.pieces import Mapper, map_here
from members.data.folds import with_folds
from members.data.loading import Data, load_data
from members.models.builtin import is_one_tensor
from members.models.tabular_defaults import MIN_GAIN, WIDER, TabularDefaults
from orchestrator.config.schema import AUTO_FOLDS, Config
from orchestrator.errors import ConfigError
from orchestrator.training.auto_folds import suits_folds, with_folds_of
from orchestrator.training.backbones import (
    backbone_settings,
    largest_image,
    load_backbones,
    through_backbones,
)
from orchestrator.training.imported_trees import with_imported_trees
from orchestrator.training.start_from import EarlierRun
from orchestrator.training.starting_weights import with_starting_weights

_UNLABELLED_DIVERSITY = 0.2


def load_for(
    config: Config,
    source: Any = None,
    resumes: str | None = None,
    legacy: bool = False,
    tell: Callable[[str], None] = lambda _: None,
    released: bool = False,
    on_disk: bool | None = None,
    mapper: Mapper = map_here,
) -> Data:
    """The data as the config's members need it. `tell` announces long waits.

    The other arguments are `load_data`'s.
    """
    start_from = config.ensemble.start_from
    earlier = None if start_from is None else EarlierRun.read(start_from, config)
    earlier_keys = earlier.description.get("backbones", ()) if earlier else ()
    uses = load_backbones(config.absolute(), released, earlier_keys)
    load = partial(
        load_data,
        config.data,
        source,
        config.prefers_tabular,
        config.train.batch_size,
        legacy=legacy,
        backbone_size=largest_image(config, uses),
        mapper=mapper,
    )
    data = load(
        resumes=None if any(uses) else resumes,
        fitted=earlier.fitted() if earlier else None,
        released=released,
        on_disk=on_disk,
    )
    # Another encoder must get the same rows in the same order.
    load_again = partial(load, released=data.preprocessor.released, on_disk=data.is_from_disk)
    info = data.info
    data.checksums = checksums_of(data.splits.values())
    if any(uses):
        if resumes not in (None, fingerprint_with(data, uses)) and not released:
            return load_for(config, source, resumes, legacy, tell, released=True)
        fitted = earlier.description.get("inputs", {}) if earlier else None
        data = through_backbones(data, uses, config, tell, fitted, mapper)
    data = with_starting_weights(data, config, lambda its: load_again(fitted=(its, info)))
    folds = config.ensemble.fold_count
    if earlier is not None:
        folds = earlier.fold_count
        data = earlier.added_to(data, folds > 1)
    elif config.ensemble.folds == "auto" and suits_folds(config, data):
        folds = AUTO_FOLDS
    data = with_imported_trees(data, config, source)
    return data if folds == 1 else with_folds(data, folds, config.data.split_seed)


def resolve(config: Config, data: Data) -> Config:
    """A copy with absolute paths, and with what `auto` and unset keys stand for on this data."""
    config = with_folds_of(config, data).absolute()
    unset, shape = config.open_keys(), data.preprocessor.encoder.input_shape()
    is_image = is_one_tensor(shape) and len(shape) == 3 and min(shape[1:]) >= 16
    usual = (
        "lenet5" if is_image else "tabular" if data.is_table and config.prefers_tabular else "mlp"
    )
    for kind in config.model_sections():
        kind.model = ("head" if kind.backbone else usual) if kind.model == "auto" else kind.model
    given = config.data.unlabelled is not None or data.unlabelled is not None
    if given and config.objective.unlabelled_diversity is None:
        config.objective.unlabelled_diversity = _UNLABELLED_DIVERSITY
    chosen: dict[str, object] = {}
    if any(kind.model == "tabular" for kind in config.model_sections()):
        if not data.is_table:
            raise ConfigError("ensemble.model=tabular needs a table, or an array of flat examples.")
        chosen = _tabular_settings(config, data, [key for _, key in unset])
    if any(kind.backbone for kind in config.model_sections()):
        chosen = backbone_settings(config, data, [key for _, key in unset])
    if "loss" in config.objective.own_functions():
        chosen["diversity"] = 0.0  # A loss that grows linearly, minus a variance, has no minimum.
    for section, key in unset:  # Even those that keep their default now count as set.
        settings = getattr(config, section)
        setattr(settings, key, chosen.get(key, getattr(settings, key)))
    return config


def _tabular_settings(config: Config, data: Data, unset: list[str]) -> dict[str, object]:
    defaults, train = TabularDefaults.of(data), config.train

    def optimizer(named: str | None) -> dict[str, object]:
        name = named or ("adamw" if "optimizer" in unset else train.optimizer)
        values: dict[str, object] = {"optimizer": name, "l2": 0.0}
        values |= {"weight_decay": defaults.weight_decay} if name == "adamw" else {}
        return values if name == "sgd" else values | {"lr": defaults.lr}

    for kind in config.ensemble.members:
        for key, value in optimizer(kind.optimizer).items() if kind.model == "tabular" else ():
            if key in unset and getattr(kind, key) is None:
                setattr(kind, key, value)
    if not config.prefers_tabular:  # The rest is the same for all members.
        return {}
    own = {} if config.ensemble.members else optimizer(None)
    rows = len(data.splits["train"])
    per_epoch = BatchSampler(rows, defaults.batch_size, 1, 0).steps_per_epoch
    ensemble, steps = config.ensemble, defaults.steps
    has_shape = "width" in ensemble.model_args or ensemble.weights or data.trained
    if defaults.suits_wider and "epochs" in unset and not (has_shape or ensemble.members):
        ensemble.model_args = WIDER | ensemble.model_args
        steps //= 2
    fitting = math.ceil(max(steps / per_epoch, train.warmup_epochs))
    epochs = fitting if "epochs" in unset else train.epochs
    patience = max(2, math.ceil(epochs / 4))
    if "epochs" in unset:
        patience = min(patience, defaults.patience)
    if "patience" in unset and train.min_gain is None and train.time_limit is None:
        train.min_gain = MIN_GAIN
    return own | {
        "batch_size": defaults.batch_size,
        "epochs": epochs,
        "schedule": "linear",
        "warmup_epochs": round(0.05 * epochs, 2),
        "patience": patience if len(data.splits["validation"]) else None,
    }
