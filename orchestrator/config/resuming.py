"""Decides whether a config and its data continue a stored run."""

from pathlib import Path
from typing import Any

from analysis.io.redaction import redact, redact_values
from members.data.settings import DataSettings
from orchestrator.config.files import flatten
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError

_MAY_CHANGE = (
    *("cluster.", "checkpoint.", "tracking.", "sweep."),
    *("train.compile", "train.baselines", "train.analysed_rows", "train.cudnn_benchmark"),
)
_PLACES = ("data.source", "data.validation", "data.test", "data.unlabelled")


def with_stored_choices(config: Config, stored: Config) -> Config:
    """Where the config leaves the model, its defaults, folds or fusing open, they are as stored."""
    config = config.model_copy(deep=True)
    for section, key in set(config.open_keys()) - set(stored.open_keys()):
        setattr(getattr(config, section), key, getattr(getattr(stored, section), key))
    for own, began in zip(config.model_sections(), stored.model_sections(), strict=False):
        if (own.model, began.model) == ("auto", "tabular"):
            own.model = began.model
        if own.model == "tabular" and "width" in began.model_args:
            chosen = began.model_args.keys() & {"width", "dropout"}
            own.model_args = {key: began.model_args[key] for key in chosen} | own.model_args
    if config.train.min_gain is None:
        config.train.min_gain = stored.train.min_gain
    if config.ensemble.folds == "auto":
        config.ensemble.folds = stored.ensemble.folds
    if config.ensemble.fuse == "auto":
        config.ensemble.fuse = stored.ensemble.fuse
    for kind, before in zip(config.ensemble.members, stored.ensemble.members, strict=False):
        for key in (
            ("optimizer", "lr", "weight_decay", "l2")
            if kind.model == "tabular" or kind.backbone
            else ()
        ):
            if getattr(kind, key) is None:
                setattr(kind, key, getattr(before, key))
        if kind.fuse == "auto" or (kind.fuse is None and config.ensemble.fuse == "auto"):
            kind.fuse = before.fuse
    return config


def check_continues(config: Config, stored: Config, same_data: bool) -> None:
    now, before = (flatten(redact_values(each.model_dump())) for each in (config, stored))
    for key in now | before:
        value, old = now.get(key), before.get(key)
        if key.startswith(_MAY_CHANGE) or key.endswith(".fuse") or _same(key, value, old):
            continue
        moved = key in _PLACES and same_data
        if not moved and key.removeprefix("data.") not in DataSettings.INCIDENTAL:
            raise ConfigError(
                f"Cannot resume: {key} is {redact(repr(value))}, but the run began with "
                f"{redact(repr(old))}. Set it back, or start a new run with another --out."
            )
    if not same_data and any(kind.backbone for kind in config.ensemble.kinds()):
        raise ConfigError(
            "Cannot resume: the examples or the backbone changed since the run began."
        )
    if not same_data:
        raise ConfigError(
            "Cannot resume: the examples in data.source changed since the run began, or this "
            "version reads them differently, as with a total row or Parquet partitions."
        )


def _same(key: str, value: Any, old: Any) -> bool:
    # Files and runs may move, as uploaded ones do with each Ray job.
    if (
        key.endswith((".model", ".weights", ".backbone", ".loss", ".measure"))
        and isinstance(value, str)
        and isinstance(old, str)
    ):
        return value.rpartition("/")[2] == old.rpartition("/")[2]
    if key == "ensemble.trees":
        return [Path(each).name for each in value] == [Path(each).name for each in old]
    return bool(value == old or (key == "ensemble.start_from" and value and old))
