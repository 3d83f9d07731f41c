"""From the `data:` section to the three splits that training sees."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.table import Table
from analysis.io.text import counted, listed, quoted
from analysis.provenance import Provenance
from members.data import builtin
from members.data.arrays import ArrayEncoder, ArraySplit
from members.data.base import SPLITS, DataInfo, Split
from members.data.datasets import DatasetEncoder, DatasetSplit
from members.data.encoder import EncodedSplit, FitOptions
from members.data.images.encoder import ImageEncoder, ImageSplit
from members.data.images.paths import ListedImages, listed_images, only_path_column
from members.data.images.sources import Images
from members.data.preprocessing import AnyEncoder, Preprocessor
from members.data.raw_split import RawSplit
from members.data.repeats import find_provenance, new_classes, seen_inputs
from members.data.settings import DataSettings
from members.data.sources import UNLABELLED, read_splits
from members.data.splitting import split_rows, subsample
from members.data.tabular.encoder import TableEncoder
from members.data.targets import Targets, explain_missing, match_targets, read_targets
from members.data.text import TextEncoder
from members.seeds import derive_seed
from members.specs import TrainedMember

Choice = dict[str, tuple[str, np.ndarray]]
"""For each split, the raw split that it comes from and its rows there."""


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
    trained: Sequence[TrainedMember] = ()
    """The members of the run whose preprocessing this is, if it starts from one."""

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
) -> Data:
    """Reads, splits and encodes the data, fitting everything on the training split alone.

    Args:
        settings: the config's `data:` section.
        source: in place of settings.source, a DataFrame, an (X, y) pair, a map-style
            Dataset, or a dict of those keyed by split.
        embed: gives a large category one feature, its code, for a model that embeds it.
        batch_size: to refuse images so large that a batch would not fit in memory.
        resumes: the fingerprint of a run to continue. It goes on by the rules it began with.
        legacy: types columns and reads images as preprocessing format 1 did.
        backbone_size: the height and width at which backbones will take the images.
        fitted: an earlier run's encoder, classes and scaling of targets, in place of new ones.
        released: reads and splits by the rules of preprocessing format 2. `legacy` implies it.
    """
    options = FitOptions(embed, batch_size, legacy, backbone_size, released or legacy)
    try:
        data = _load(settings, source, options, fitted)
    except TableError as error:
        raise InputError(f"{error} {error.hint}".strip()) from None
    if resumes in (None, data.fingerprint):
        return data
    earlier_rules = [options._replace(released=True)]
    if fitted is None:
        earlier_rules.append(options._replace(released=True, legacy=True))
    for rules in earlier_rules:
        with contextlib.suppress(InputError):
            before = _load(settings, source, rules, fitted)
            if before.fingerprint == resumes:
                before.notes.append("The data is read as by the version that began this run.")
                return before
    return data


def _load(
    settings: DataSettings,
    source: Any,
    options: FitOptions,
    fitted: tuple[AnyEncoder, DataInfo] | None = None,
) -> Data:
    settings.check()
    settings = builtin.with_defaults(settings)
    diagnostics = Diagnostics()
    raw, unlabelled = read_splits(settings, source, diagnostics)
    _open_listed_images(raw, settings, options.backbone_size is not None, diagnostics)
    for split in raw.values() if options.legacy else ():
        split.targets.categorical = set()
    for split in raw.values() if options.released else ():
        # Only images, and Datasets with `classes` of their own, had names for their classes.
        had_names = isinstance(split.inputs, Images) or hasattr(split.inputs, "classes")
        if isinstance(split.inputs, Table) or not had_names:
            split.classes = None
    targets = (
        _known_targets(raw, fitted[1]) if fitted else read_targets(raw, settings.task, diagnostics)
    )
    chosen = _choose_rows(raw, targets, settings, diagnostics, options.released)
    if fitted:
        encoder, info = fitted
    else:
        rows = chosen["train"][1]
        encoder = _fit(raw["train"], rows, settings, diagnostics, options)
        encoder.identity = "stored" if options.released else "decoded"
        info = _describe(targets, targets.values["train"][rows], encoder)
    splits: dict[str, EncodedSplit] = {}
    for name, (origin, rows) in chosen.items():
        # A rare category that the split left out of train is not the user's fault.
        told = diagnostics if origin == name else Diagnostics()
        splits[name] = encoder.encode(raw[origin].inputs, rows, settings, told)
        splits[name].targets, splits[name].rows = targets.values[origin][rows], rows
        weights, groups = raw[origin].weights, raw[origin].groups
        splits[name].weights = None if weights is None else weights[rows]
        splits[name].groups = None if groups is None else groups[rows]
        if weights is not None and len(rows) and not weights[rows].any():
            raise InputError(f"data.weight: every {name} example has the weight 0.")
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
    _warn_of_weak_splits(splits, targets, diagnostics)
    provenance = find_provenance(settings, identities, diagnostics)
    if targets.task == "classification" and not fitted:
        provenance["test"] = replace(provenance["test"], new_classes=new_classes(splits))
    return Data(
        splits={name: splits[name] for name in SPLITS},
        info=info,
        preprocessor=preprocessor,
        fingerprint=_fingerprint(splits, hashes, targets),
        provenance=provenance,
        unlabelled=splits.get(UNLABELLED),
        feature_columns=encoder.feature_columns() if isinstance(encoder, TableEncoder) else None,
        notes=diagnostics.notes,
        warnings=diagnostics.warnings,
        identities=identities,
        seen_inputs=seen_inputs(identities),
    )


def _known_targets(raw: dict[str, RawSplit], info: DataInfo) -> Targets:
    """With the classes, in their order, of the model that is to go on training."""
    values = {}
    for name, split in raw.items():
        rows, known, others = match_targets(split, info, Diagnostics())
        if others:
            raise InputError(
                f"{split.targets.source} has {counted(others, 'row')} of a class that the earlier "
                f"run lacks; it has {listed(info.names, 10)}. Train without --from."
            )
        missing = -1 if info.task == "classification" else np.nan
        values[name] = np.full((len(split.targets), *known.shape[1:]), missing, known.dtype)
        values[name][rows] = known
    return Targets(info.task, info.names, values)


def _open_listed_images(
    raw: dict[str, RawSplit], settings: DataSettings, for_backbone: bool, diagnostics: Diagnostics
) -> None:
    """Replaces tables with the images that they name, if images are asked for or all there is."""
    table = raw["train"].inputs
    if not isinstance(table, Table) or settings.text is not None:
        return
    unused = [*raw["train"].reserved, *(table.find(key, "data.drop") for key in settings.drop)]
    names = [name for name in table.columns if name not in unused]
    declared = settings.categorical or settings.numeric
    if not (
        for_backbone
        or settings.image_size
        or settings.augment
        or (len(names) == 1 and not declared)
    ):
        return
    if name := only_path_column(table, names, "Leave all but one out with data.drop."):
        diagnostics.note(f"Images: the files in {quoted(name)}. Other columns are no input.")
        for split in raw.values():
            if isinstance(split.inputs, Table):
                split.inputs = listed_images(split.inputs, split.inputs.find(name, "The images"))


def _choose_rows(
    raw: dict[str, RawSplit],
    targets: Targets,
    settings: DataSettings,
    diagnostics: Diagnostics,
    released: bool,
) -> Choice:
    labelled = {name: np.flatnonzero(targets.known(name)) for name in raw}
    for name, rows in labelled.items():
        source = raw[name].targets.source
        if len(rows) == 0:
            remedy = " Set data.test to 0 to do without it." * (name == "test")
            raise InputError(f"Every target in {source} is missing.{remedy}")
        if missing := len(raw[name].targets) - len(rows):
            why = ""
            if targets.task == "classification":
                why = explain_missing(raw[name], np.flatnonzero(~targets.known(name)))
            diagnostics.warn(f"{source}: left out {counted(missing, 'row')} without a target.{why}")
    groups, times = raw["train"].groups, raw["train"].times
    found = {"group": groups, "weight": raw["train"].weights, "time": times}
    if absent := [key for key in settings.roles() if found[key] is None]:
        raise InputError(f"data.{absent[0]} needs a source with columns or named arrays.")
    for name in set(raw) - {"train"}:
        own = raw[name].groups
        if groups is not None and own is not None and (both := sorted(set(groups) & set(own))):
            diagnostics.warn(f"The groups {listed(both, 3)} are in both train and {name}.")

    wanted = {"validation": settings.validation, "test": settings.test}
    fractions = {name: float(fraction) for name, fraction in wanted.items() if name not in raw}
    pool = labelled["train"]
    drawn = split_rows(
        targets.strata("train")[pool],
        None if groups is None else groups[pool],
        fractions,
        derive_seed("split", settings.split_seed),
        None if times is None else times[pool],
        keep_rare=released,
    )
    chosen = {}
    for name in SPLITS:
        origin = name if name in raw else "train"
        rows = pool[drawn.get(name, pool[:0])] if origin == "train" else labelled[name]
        seed = derive_seed("limit", settings.split_seed, name)
        keep_rare = released or name != "test"
        chosen[name] = (
            origin,
            subsample(rows, targets.strata(origin), settings.limit, seed, keep_rare),
        )
    timed = [
        (n, t[rows])
        for n, (o, rows) in chosen.items()
        if (t := raw[o].times) is not None and len(rows)
    ]
    for (earlier, before), (later, after) in itertools.combinations(timed, 2):
        if after.min() <= before.max():
            diagnostics.warn(
                f"Not every {later} example is later than those of {earlier} (data.time)."
            )
    return chosen


def _fit(
    raw: RawSplit,
    rows: np.ndarray,
    settings: DataSettings,
    diagnostics: Diagnostics,
    options: FitOptions,
) -> AnyEncoder:
    inputs = raw.inputs
    only_for = {
        "a table": (Table, ("drop", "numeric", "categorical")),
        "images": (Images, ("augment", "image_size")),
    }
    for what, (kind, keys) in only_for.items():
        for key in keys:
            is_listed = key == "drop" and isinstance(inputs, ListedImages)
            if getattr(settings, key) and not isinstance(inputs, kind) and not is_listed:
                raise InputError(f"data.{key} applies only to {what}, and this source is not.")
    if settings.text is not None:
        return TextEncoder.fit(inputs, raw.reserved, settings, diagnostics)
    if isinstance(inputs, Table):
        targets = list(raw.targets.columns)
        return TableEncoder.fit(inputs, rows, raw.reserved, targets, settings, diagnostics, options)
    if isinstance(inputs, Images):
        if settings.augment:
            diagnostics.note(f"Augmentation: {' and '.join(settings.augment)} (data.augment).")
        return ImageEncoder.fit(inputs, rows, settings, diagnostics, options)
    if isinstance(inputs, np.ndarray):
        if inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] > 4:
            diagnostics.warn(
                f"Examples of shape {list(inputs.shape[1:])} look like images with their channels "
                "last. For a convolutional model, put channels first or set data.image_size."
            )
        return ArrayEncoder.fit(inputs, rows, settings)
    return DatasetEncoder.fit(raw, rows, diagnostics)


def _describe(targets: Targets, train: np.ndarray, encoder: AnyEncoder) -> DataInfo:
    embedded = encoder.embedded() if isinstance(encoder, TableEncoder) else []
    info = DataInfo(targets.task, encoder.input_shape(), targets.names, embedded=embedded)
    if targets.task == "classification":
        return replace(info, numbered=targets.numbered)
    with np.errstate(over="ignore"):
        mean, spread = train.mean(axis=0), train.std(axis=0)
    if not np.isfinite(spread).all():
        raise InputError("The targets are too large to scale.")
    scale = np.where((np.ptp(train, axis=0) > 0) & (spread > 0), spread, 1.0)
    return replace(info, target_mean=mean.tolist(), target_scale=scale.tolist())


def _warn_of_weak_splits(
    splits: dict[str, EncodedSplit], targets: Targets, diagnostics: Diagnostics
) -> None:
    train = splits["train"]
    if targets.task == "classification":
        absent = np.setdiff1d(np.arange(len(targets.names)), train.targets)
        if len(absent):
            diagnostics.warn(
                f"No training example is of class {listed(targets.names[c] for c in absent)}."
            )
    for name in SPLITS[1:]:
        split = splits[name]
        if isinstance(split, DatasetSplit) and split.random:
            diagnostics.warn(
                "The Dataset transforms held-out examples at random too, under a fixed seed. "
                "To evaluate without that, give a dict of Datasets by split."
            )


def _fingerprint(
    splits: dict[str, EncodedSplit], digests: dict[str, np.ndarray | None], targets: Targets
) -> str:
    digest = hashlib.sha256(json.dumps([targets.task, targets.names]).encode())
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
    return digest.hexdigest()
