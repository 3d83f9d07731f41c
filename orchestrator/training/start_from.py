"""Starts a run from an earlier one's members and preprocessing (docs/training.md)."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors

from analysis.io.errors import InputError
from analysis.io.run_folder import (
    CONFIG_FILE,
    MODEL_DIR,
)
from analysis.io.temporary import TemporaryFolder
from analysis.io.text import counted
from analysis.saved_options import read_saved_options
from members.data.base import DataInfo
from members.data.loading import Data
from members.data.preprocessing import AnyEncoder, Preprocessor
from members.ensemble import networks_of, read_description, weights_file
from members.models.weights import unpack
from members.specs import MemberConfig, TrainedMember
from orchestrator.config.files import load_config
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.storage.earlier_run import records_of
from orchestrator.storage.fetching import download_run, is_remote
from orchestrator.training.seen_before import SeenBefore

# A full learning rate would undo what the members have learnt.
_LR_FACTOR = 0.1


@dataclass(frozen=True)
class EarlierRun:
    description: dict[str, Any]
    """Its model.json."""
    members: list[TrainedMember]
    seen: SeenBefore
    options: dict[str, Any]
    """Those saved with its analysis, such as costs."""

    @classmethod
    def read(cls, source: str, config: Config) -> Self:
        """Refuses a config that would leave out any of its members."""
        uri = config.tracking.uri
        with records_of(source, uri) as records, TemporaryFolder() as scratch:
            folder = download_run(source, scratch, uri) if is_remote(source) else records
            description = read_description(folder / MODEL_DIR)
            places = _places(load_config(records / CONFIG_FILE), config)
            members = [
                TrainedMember(
                    *place,
                    entry["model_args"],
                    entry.get("seed", 0),
                    entry.get("dtype", "float32"),
                    _member_weights(folder, index),
                )
                for index, (place, entry) in enumerate(
                    zip(places, networks_of(description), strict=True)
                )
            ]
            seen = SeenBefore.read(records, "the run that this one started from")
            return cls(description, members, seen, read_saved_options(folder) or {})

    @property
    def fold_count(self) -> int:
        return 1 + max(member.fold for member in self.members)

    def fitted(self) -> tuple[AnyEncoder, DataInfo]:
        encoder = Preprocessor.from_json(self.description["preprocessor"]).encoder
        return encoder, DataInfo(**self.description["data"])

    def added_to(self, data: Data, folds: bool) -> Data:
        """The data with these members, and with what they have seen of its held-out splits."""
        note = (
            f"Starting from {counted(len(self.members), 'trained member')} and their preprocessing."
        )
        data = replace(data, trained=self.members, options=self.options, notes=[*data.notes, note])
        return self.seen.applied_to(data, folds)


def continued(config: MemberConfig, member: TrainedMember, given: dict[str, Any]) -> MemberConfig:
    """The config of a trained member. `given` are the model_args that the user has set."""
    scaling = ""
    if config.model == "tabular":
        tensors = unpack(member.weights)
        fitted = b"".join(tensors[name].numpy().tobytes() for name in ("center", "spread"))
        scaling = hashlib.sha256(fitted).hexdigest()
    return replace(
        config,
        model_args=member.model_args | given,
        optimizer=replace(config.optimizer, lr=config.optimizer.lr * _LR_FACTOR),
        weights=None,
        dtype=member.dtype,
        scaling=scaling,
    )


def _member_weights(folder: Path, index: int) -> bytes:
    file = weights_file(folder / MODEL_DIR, index)
    try:
        packed = file.read_bytes()
        safetensors.deserialize(packed)
    except (OSError, safetensors.SafetensorError):
        raise InputError(
            f"--from: that run's {MODEL_DIR}/{file.name} is missing, truncated or damaged."
        ) from None
    return packed


def check_keeps_members(config: Config) -> None:
    """Refuses a config that would leave out a member of the run that it starts from."""
    if config.ensemble.start_from is not None:
        with records_of(config.ensemble.start_from, config.tracking.uri) as records:
            _places(load_config(records / CONFIG_FILE), config)


def _places(earlier: Config, config: Config) -> list[tuple[int, int]]:
    """The fold and the kind of each of the earlier members."""
    before, now = earlier.ensemble.kinds(), config.ensemble.kinds()
    if config.ensemble.folds not in (earlier.ensemble.folds, "auto"):
        raise ConfigError(f"--from needs that run's ensemble.folds={earlier.ensemble.folds}.")
    for place, kind in enumerate(before):
        name, own = kind.model.rpartition(":")[2], now[place] if place < len(now) else None
        if own is None or own.model.rpartition(":")[2] != name or own.count < kind.count:
            raise ConfigError(
                f"--from keeps all members, so the ensemble needs at least {kind.count} of {name}"
                + f" as entry {place} of ensemble.members" * (len(before) + len(now) > 2)
                + ". Members can be added, but not removed or replaced."
            )
    return [
        (fold, place)
        for fold in range(earlier.ensemble.fold_count)
        for place, kind in enumerate(before)
        for _ in range(kind.count)
    ]
