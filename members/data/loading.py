"""From the `data:` section to the three splits that training sees."""

import contextlib
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.table import Table
from analysis.provenance import Provenance
from members.data import builtin
from members.data.arrays import ArraySplit
from members.data.base import SPLITS, DataInfo, Split
from members.data.checksums import Checksums
from members.data.choosing import check_rows, choose_rows, find_periods
from members.data.datasets import DatasetSplit
from members.data.disk.pieces import Mapper, map_here
from members.data.disk.ray_dataset import ray_datasets_as_sources
from members.data.disk.tables import TablesOnDisk
from members.data.encoder import EncodedSplit, FitOptions
from members.data.fitting import Encoded, describe, fit_encoder, open_listed_images
from members.data.images.encoder import ImageSplit
from members.data.images.sources import Images
from members.data.other_columns import Decoded, other_columns
from members.data.preprocessing import AnyEncoder, Preprocessor
from members.data.raw_split import RawSplit
from members.data.repeats import find_provenance, seen_inputs
from members.data.settings import DataSettings
from members.data.sources import UNLABELLED, as_raw_splits, open_splits
from members.data.tabular.encoder import TableEncoder
from members.data.targets import TARGET_TYPES, known_targets, read_targets
from members.specs import TrainedMember

_FROM_DISK = "disk-"


@dataclass(frozen=True)
class ImportedOutputs:
    """A user's model file as an ImportedMember, and its [N, width] outputs by split."""

    member: Any
    outputs: dict[str, np.ndarray]


@dataclass
class Data:
    splits: dict[str, Split]
    """Keyed by SPLITS."""
    info: DataInfo
    preprocessor: Preprocessor
    fingerprint: str
    """Changes when the examples or their split do, so that a resumed run can notice."""
    provenance: dict[str, Provenance]
    """Keyed by SPLITS: how each was drawn, and what has seen it."""
    unlabelled: Split | None = None
    """Inputs without targets. None also for `shuffled`, whose rows training makes."""
    feature_columns: np.ndarray | None = None
    """[features] the number of the input column that each comes from, for a table."""
    notes: list[str] = field(default_factory=list)
    """What was inferred and dropped."""
    warnings: list[str] = field(default_factory=list)
    folds: np.ndarray | None = None
    """[N] each training example's fold. The validation split is then the training split."""
    identities: dict[str, np.ndarray] = field(default_factory=dict)
    """[N] hashes of each split's inputs; empty where reading them all would be too slow."""
    seen_inputs: np.ndarray | None = None
    """The sorted hashes of all that training sees, and saw in the runs that it starts from."""
    other_columns: Sequence[Decoded] = ()
    """The test rows' columns that are no input, for a table in memory."""
    trained: Sequence[TrainedMember] = ()
    """The members of the run whose preprocessing this is, if it starts from one."""
    options: dict[str, Any] = field(default_factory=dict)
    """Those that were saved with that run's analysis."""
    checksums: Checksums | None = None
    """Of a Dataset's inputs, of which the fingerprint covers only the first few."""
    imported: Sequence[ImportedOutputs] = ()
    """For each file in ensemble.trees."""
    has_own_validation: bool = False
    """Whether the validation split was given, and not drawn from the training source."""

    @property
    def fold_count(self) -> int:
        return 1 if self.folds is None else int(self.folds.max()) + 1

    @property
    def is_from_disk(self) -> bool:
        """Whether it is a table that was split and encoded into a store."""
        return self.fingerprint.startswith(_FROM_DISK)

    @property
    def is_table(self) -> bool:
        """Whether each example is a row of numbers: from a table, or from a flat array."""
        train = self.splits["train"]
        flat = isinstance(train, ArraySplit) and train.features.ndim == 2
        flat = flat and type(self.preprocessor) is Preprocessor  # Not the features of a backbone.
        return flat and not getattr(self.preprocessor.encoder, "integers", False)


def load_data(
    settings: DataSettings,
    source: Any = None,
    embed: bool = False,
    batch_size: int = 1,
    resumes: str | None = None,
    legacy: bool = False,
    backbone_size: tuple[int, int] | None = None,
    fitted: tuple[AnyEncoder, DataInfo] | None = None,
    released: bool = False,
    on_disk: bool | None = None,
    mapper: Mapper = map_here,
) -> Data:
    """Reads, splits and encodes the data, fitting everything on the training split alone.

    Args:
        settings: the config's `data:` section.
        source: in place of settings.source, a DataFrame, an (X, y) pair, a map-style or Ray
            Dataset, or a dict of those keyed by split.
        embed: gives a large category one feature, its code, for a model that embeds it.
        batch_size: to refuse images so large that a batch would not fit in memory.
        resumes: the fingerprint of a run to continue. It goes on by the rules it began with.
        legacy: types columns and reads images as preprocessing format 1 did.
        backbone_size: the height and width at which backbones will take the images.
        fitted: an earlier run's encoder, classes and scaling of targets, in place of new ones.
        released: reads and splits by the rules of preprocessing format 2. `legacy` implies it.
        on_disk: whether a table goes to the store; by default if it exceeds data.memory_gb.
        mapper: encodes the chunks of such a table.
    """
    if resumes is not None:  # Their batches differ, so a run goes on the way that it began.
        on_disk = resumes.startswith(_FROM_DISK)
    options = FitOptions(embed, batch_size, legacy, backbone_size, released or legacy)
    try:
        data = _load(settings, source, options, fitted, on_disk, mapper)
    except InputError as error:
        # Today's rules may refuse what an earlier release read.
        before = _as_begun(settings, source, options, fitted, resumes)
        if before is not None:
            return before
        if isinstance(error, TableError):
            raise InputError(f"{error} {error.hint}".strip()) from None
        raise
    if resumes == data.fingerprint:
        return data
    return _as_begun(settings, source, options, fitted, resumes) or data


def _as_begun(
    settings: DataSettings,
    source: Any,
    options: FitOptions,
    fitted: tuple[AnyEncoder, DataInfo] | None,
    fingerprint: str | None,
) -> Data | None:
    """The data by the rules of an earlier release, if one of them gives this fingerprint."""
    if fingerprint is None or fingerprint.startswith(_FROM_DISK):
        return None
    earlier_rules = [options._replace(released=True)]
    if fitted is None:
        earlier_rules.append(options._replace(released=True, legacy=True))
    for rules in earlier_rules:
        with contextlib.suppress(InputError):
            before = _load(settings, source, rules, fitted)
            if before.fingerprint == fingerprint:
                before.notes.append("The data is read as by the version that began this run.")
                return before
    return None


def _load(
    settings: DataSettings,
    source: Any,
    options: FitOptions,
    fitted: tuple[AnyEncoder, DataInfo] | None,
    on_disk: bool | None = False,
    mapper: Mapper = map_here,
) -> Data:
    settings.check()
    settings = builtin.with_defaults(settings)
    diagnostics = Diagnostics()
    found, unlabelled = open_splits(settings, source, diagnostics, options.format)
    with ray_datasets_as_sources(found, settings.cache_folder()) as found:
        tables = None
        if on_disk is not False and not options.released:
            tables = TablesOnDisk.of(found, settings, options, fitted, mapper)
        encoded, others = None, []
        if tables is None or not tables.are_needed(math.inf if on_disk else tables.nbytes):
            raw = as_raw_splits(found if tables is None else tables.sources, settings)
            encoded = _encode_in_memory(raw, settings, options, fitted, tables, diagnostics)
            if encoded is not None:
                rows = encoded.splits["test"].rows
                others = other_columns(raw.get("test", raw["train"]), rows, encoded.encoder)
            del raw
        if encoded is None:
            assert tables is not None
            encoded = tables.load(diagnostics)
    encoder, info, splits, periods, seen = encoded
    preprocessor = Preprocessor(encoder, options.legacy, options.released)
    if settings.unlabelled is not None:
        unlabelled = settings.places().get(UNLABELLED)
    if unlabelled is not None:
        prepared = preprocessor.prepare(unlabelled, settings)
        assert isinstance(prepared.split, EncodedSplit)
        splits[UNLABELLED] = prepared.split
        for warning in prepared.warnings:
            diagnostics.warn(f"Unlabelled inputs: {warning}")
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    diagnostics.note(f"Examples: {sizes}.")

    hashes = {name: encoder.identities(split) for name, split in splits.items()}
    identities = {name: own for name, own in hashes.items() if own is not None}
    identities = identities if identities.keys() >= set(SPLITS) else {}
    _warn_of_weak_splits(splits, info, diagnostics)
    provenance = find_provenance(settings, identities, diagnostics)
    provenance = {name: replace(each, periods=periods) for name, each in provenance.items()}
    if not fitted:
        target_type = TARGET_TYPES[info.task]
        provenance["test"] = target_type.test_provenance(provenance["test"], splits, info)
    return Data(
        splits={name: splits[name] for name in SPLITS},
        info=info,
        preprocessor=preprocessor,
        fingerprint=_fingerprint(splits, hashes, info),
        provenance=provenance,
        unlabelled=splits.get(UNLABELLED),
        feature_columns=encoder.feature_columns() if isinstance(encoder, TableEncoder) else None,
        notes=diagnostics.notes,
        warnings=diagnostics.warnings,
        identities=identities,
        other_columns=others,
        has_own_validation="validation" in found,
        seen_inputs=seen_inputs(identities) if seen is None or UNLABELLED in splits else seen,
    )


def _encode_in_memory(
    raw: dict[str, RawSplit],
    settings: DataSettings,
    options: FitOptions,
    fitted: tuple[AnyEncoder, DataInfo] | None,
    tables: TablesOnDisk | None,
    diagnostics: Diagnostics,
) -> Encoded | None:
    """None if the tables' categories turn out so wide that they belong on disk after all."""
    open_listed_images(raw, settings, options.backbone_size is not None, diagnostics)
    for split in raw.values() if options.legacy else ():
        split.targets.categorical = set()
    for split in raw.values() if options.released else ():
        # Only images, and Datasets with `classes` of their own, had names for their classes.
        had_names = isinstance(split.inputs, Images) or hasattr(split.inputs, "classes")
        if isinstance(split.inputs, Table) or not had_names:
            split.classes = None
    targets = (
        known_targets(raw, fitted[1], settings)
        if fitted
        else read_targets(raw, settings, diagnostics, options.released)
    )
    check_rows(raw, targets, settings, diagnostics)
    chosen = choose_rows(raw, targets, settings, diagnostics, options.released)
    periods = find_periods(raw, chosen, diagnostics)
    if fitted:
        encoder, info = fitted
    else:
        rows = chosen["train"][1]
        encoder = fit_encoder(raw["train"], rows, settings, diagnostics, options)
        encoder.identity = "stored" if options.released else "decoded"
        info = describe(targets, targets.values["train"][rows], encoder)
    if tables is not None and isinstance(encoder, TableEncoder):
        count = sum(len(rows) for _, rows in chosen.values())
        if tables.are_needed(4 * count * encoder.input_shape()[0]):
            return None
    splits: dict[str, EncodedSplit] = {}
    for name, (origin, rows) in chosen.items():
        # A rare category that the split left out of train is not the user's fault.
        told = diagnostics if origin == name else Diagnostics()
        splits[name] = encoder.encode(raw[origin].inputs, rows, settings, told)
        splits[name].targets, splits[name].rows = targets.values[origin][rows], rows
        weights, groups = raw[origin].weights, raw[origin].groups
        splits[name].weights = None if weights is None else weights[rows]
        splits[name].groups = None if groups is None else groups[rows]
    return Encoded(encoder, info, splits, periods)


def _warn_of_weak_splits(
    splits: dict[str, EncodedSplit], info: DataInfo, diagnostics: Diagnostics
) -> None:
    warning = TARGET_TYPES[info.task].training_warning(splits["train"].targets, info)
    if warning is not None:
        diagnostics.warn(warning)
    for name in SPLITS[1:]:
        split = splits[name]
        if isinstance(split, DatasetSplit) and split.random:
            diagnostics.warn(
                "The Dataset transforms held-out examples at random too, under a fixed seed. "
                "To evaluate without that, give a dict of Datasets by split."
            )


def _fingerprint(
    splits: dict[str, EncodedSplit], digests: dict[str, np.ndarray | None], info: DataInfo
) -> str:
    digest = hashlib.sha256(json.dumps([info.task, info.names]).encode())
    for name, split in splits.items():
        digest.update(f"{name} {len(split)}".encode())
        content = [digests[name]]
        if isinstance(split, ImageSplit) and split.dtype not in (None, "uint8"):
            digest.update(b"full depth")
        if isinstance(split, DatasetSplit):
            sample = split.stacked(np.arange(min(len(split), 16)), None)
            # Rounded, as a transform's last bits may differ between machines.
            content = [values.cpu().half().numpy() for values in sample.values()]
        if split.weights is not None:
            content.append(split.weights)
        for array in (split.rows, split.targets, *content):
            digest.update(np.asarray(array).tobytes())
    return (_FROM_DISK if splits["train"].is_on_disk else "") + digest.hexdigest()
