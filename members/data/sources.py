"""Reads any source: its inputs and targets, under the splits that it comes with."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from analysis.io.delimited import ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.source import Source
from analysis.io.table import Table, from_array, from_columns, from_frame, is_frame
from analysis.io.text import listed, quoted
from analysis.io.uris import is_uri
from members import references
from members.data import builtin, datasets
from members.data.arrays import as_array
from members.data.files import LabelledImages, NamedArrays, open_path, open_uri
from members.data.images.sources import ImagePixels
from members.data.raw_split import RawSplit
from members.data.settings import BUILT_IN, MEMORY, DataSettings
from members.data.split_names import split_name
from members.data.store import memory_for
from members.data.tabular.categories import category_codes
from members.data.tabular.column import Cells, ScaledColumn
from members.data.tabular.inference import time_column
from members.randomness import CPU, preserved_globals, seed_globals

UNLABELLED = "unlabelled"
_INPUT_NAMES = ("x", "inputs", "images", "features", "data", "arr_0")
TARGET_NAMES = ("target", "targets", "label", "labels", "class", "y", "fine_label", "arr_1")


def open_splits(
    settings: DataSettings, source: Any, diagnostics: Diagnostics, format: int | None = None
) -> tuple[dict[str, Any], Any]:
    """Each split as it comes, "train" first, and the source's own unlabelled inputs if any.

    A table in files is left unread, as a Source. `format` is as in ReadOptions.
    """
    options = ReadOptions(
        **settings.model_dump(include={"header", "skip_lines", "separator", "encoding", "sheet"}),
        expected=[str(k) for k in target_keys(settings) if not str(k).lstrip("-").isdecimal()],
        format=format,
        cache=(settings.cache_folder(), memory_for(settings)),
    )
    if source is None:
        if settings.source == MEMORY:
            raise InputError("This run's data was passed in from Python. Pass it again.")
        source = open_place(settings.source, settings, options, diagnostics, stream=True)
    unlabelled = None
    if isinstance(source, Mapping) and UNLABELLED in source:
        unlabelled = source[UNLABELLED]
        kind = NamedArrays if isinstance(source, NamedArrays) else dict
        source = kind({key: value for key, value in source.items() if key != UNLABELLED})
    sources = by_split(source)
    if "train" not in sources:
        raise InputError(f"The source has {listed(sources)} and no training split.")
    for split, place in (("validation", settings.validation), ("test", settings.test)):
        if isinstance(place, str):
            found = by_split(open_place(place, settings, options, diagnostics, stream=True))
            if split not in found and len(found) > 1:
                raise InputError(f"data.{split}: {place} holds several splits, and no {split}.")
            sources[split] = found[split] if split in found else next(iter(found.values()))
        elif place == 0:
            sources.pop(split, None)
    return {"train": sources.pop("train"), **sources}, unlabelled


def as_raw_splits(sources: Mapping[str, Any], settings: DataSettings) -> dict[str, RawSplit]:
    """Reads what `open_splits` found, and sets its targets and roles apart."""
    raw = {"train": as_raw_split(read_whole(sources["train"]), settings)}
    for split, found in sources.items():
        if split != "train":
            value = read_whole(found)
            named = _with_names(settings, raw["train"], value)
            raw[split] = as_raw_split(value, named, held_out=True)
    return raw


def open_place(
    place: str,
    settings: DataSettings,
    options: ReadOptions,
    diagnostics: Diagnostics,
    stream: bool = False,
) -> Any:
    """Whatever a built-in name, a path, a URI or a function gives.

    A table in files is read whole or, with `stream`, left as a Source.
    """
    found = _open_place(place, settings, options, diagnostics)
    return found if stream else read_whole(found)


def read_whole(found: Any) -> Any:
    """Reads a Source, or those in a dict by split."""
    if type(found) is dict:
        return {split: read_whole(each) for split, each in found.items()}
    return found.read() if isinstance(found, Source) else found


def _open_place(
    place: str, settings: DataSettings, options: ReadOptions, diagnostics: Diagnostics
) -> Any:
    if place in BUILT_IN:
        return builtin.read_built_in(place, settings, options, diagnostics)
    if is_uri(place):
        return open_uri(place, options, diagnostics)
    if not references.is_reference(place):
        return open_path(Path(place).expanduser(), options, diagnostics)
    function = references.resolve(place)
    try:
        inspect.signature(function).bind(**settings.source_args)
    except TypeError as error:
        raise InputError(f"data.source_args do not fit {place}: {error}.") from None
    # Seeded, so that a function that makes up or shuffles its data does so alike on resuming.
    with preserved_globals(CPU):
        seed_globals(0, CPU)
        return function(**settings.source_args)


def as_inputs(value: Any, what: str, images: bool = False) -> Any:
    """A Table, Images or a numeric array. With `images`, not only uint8 arrays are images."""
    if is_frame(value):
        return from_frame(value)
    array = as_array(value, what)
    if ImagePixels.accepts(array, any_depth=images):
        return ImagePixels(array)
    if array.dtype.names is None and array.ndim == 1:
        array = array[:, None]
    if array.dtype.kind in "biuf":
        return array
    if array.ndim > 2:
        raise InputError(f"Expected numbers in {what}, not {array.dtype}.")
    return from_array(array, what)


def input_array(arrays: Mapping[str, np.ndarray]) -> str:
    """The name of the array that holds the inputs."""
    names = [name for name in arrays if name.lower() in _INPUT_NAMES] or list(arrays)
    if len(names) != 1:
        raise InputError(f"Call the array of inputs X, and the targets y; found {listed(arrays)}.")
    return names[0]


def by_split(source: Any) -> dict[str, Any]:
    if isinstance(source, NamedArrays):
        source = _arrays_by_split(source)
    if not isinstance(source, Mapping):
        return {"train": source}
    splits = [split_name(str(key)) for key in source]
    if None in splits or len(set(splits)) < len(splits):
        raise InputError(
            f"A dict of data is keyed train, validation and test, not {listed(source)}."
        )
    return dict(zip(map(str, splits), source.values(), strict=True))


def _with_names(settings: DataSettings, train: RawSplit, other: Any) -> DataSettings:
    """Turns positions into the training table's names, as another may order its columns anew."""
    table = from_frame(other) if is_frame(other) else other
    if not all(isinstance(t, Table) and t.named for t in (train.inputs, table)):
        return settings
    targets = list(train.targets.columns)
    classes = [name for name in targets if name in train.targets.categorical]
    settings = settings.model_copy(update={"categorical": classes * bool(train.reserved)})
    return settings.model_copy(update={"target": targets, **train.roles})


def as_raw_split(source: Any, settings: DataSettings, held_out: bool = False) -> RawSplit:
    if isinstance(source, RawSplit):
        return source
    if isinstance(source, Table) or is_frame(source):
        table = source if isinstance(source, Table) else from_frame(source)
        return _from_table(table, table, settings, held_out)
    if isinstance(source, LabelledImages):
        raw = _from_table(source.images, source.columns, settings, held_out)
        if settings.use_columns:
            raw.inputs = source.as_table()
        else:
            raw.reserved = []
        if raw.targets.columns[next(iter(raw.targets.columns))].null_count == len(source.images):
            raise InputError(f"{source.columns.source} has no labels: use one folder per class.")
        return raw
    if isinstance(source, NamedArrays):
        return _from_named_arrays(source, settings, held_out)
    if isinstance(source, tuple | list) and len(source) == 2 and not _is_example(source[0]):
        if all(datasets.is_dataset(half) and not is_frame(half) for half in source):
            raise InputError("Return Datasets in a dict: {'train': ..., 'test': ...}.")
        return _from_pair(source[0], source[1], settings, held_out)
    if isinstance(source, list) or datasets.is_dataset(source):
        raw = datasets.read_dataset(source, settings)
        _declare(raw.targets, settings)
        return raw
    raise InputError(
        f"Cannot train on a {type(source).__name__}. Give a DataFrame, an (X, y) pair, an .npz "
        "file with both, a torch Dataset, or a dict of those by split."
    )


def _is_example(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, tuple) and len(value) == 2)


def target_keys(settings: DataSettings) -> list[str | int]:
    target = settings.target
    return [] if target is None else target if isinstance(target, list) else [target]


def _from_table(inputs: Any, table: Table, settings: DataSettings, held_out: bool) -> RawSplit:
    if len(table) == 0:
        raise InputError(f"There is nothing in {table.source}.")
    _declare(table, settings)
    names = [table.find(key, "data.target") for key in target_keys(settings)]
    if len(set(names)) < len(names):
        raise InputError("data.target names a column twice.")
    if not names:
        usual = TARGET_NAMES if inputs is not table else ("target", "label")
        names = [name for name in table.columns if name.lower() in usual]
        if len(names) != 1:
            choices = f"one of {listed(table.columns, 20)}" if table.named else "-1 for the last"
            raise InputError(
                f"Set data.target to the column of {table.source} to predict: {choices}."
            )
    if inputs is table:
        declared = {table.find(key, "data.categorical") for key in settings.categorical}
        table.categorical |= declared.intersection(names)
    raw = RawSplit(inputs, table.select(names), reserved=names)
    raw.classes = table.classes.get(names[0]) if len(names) == 1 else None
    _read_roles(raw, table, settings, held_out)
    return raw


def _declare(table: Table, settings: DataSettings) -> None:
    table.decimal = settings.decimal
    table.missing = table.missing if settings.missing is None else settings.missing


def _read_roles(raw: RawSplit, table: Table, settings: DataSettings, held_out: bool) -> None:
    """Takes the groups, weights and times from the table. Held-out data needs only the groups."""
    for key, column in settings.roles().items():
        if held_out and key != "group" and table.named and table.match(str(column)) is None:
            continue
        raw.roles[key] = name = table.find(column, f"data.{key}")
        if key == "group":
            words, codes = category_codes(table, name, np.arange(len(table)), numbered=False)
            raw.groups = np.array(words, dtype=object)[codes]
            wrong = np.array([word is None for word in words])[codes]
        elif key == "weight":
            raw.weights = table.numbers(name)
            wrong = ~np.isfinite(raw.weights) | (raw.weights < 0)
        else:
            raw.time_column = time_column(table, name)
            raw.times = read_times(table, name, raw.time_column)
            continue
        if wrong.any():
            needed = "a finite number from 0 up" if key == "weight" else "a value"
            cell = table.cell(name, int(wrong.argmax()))
            raise InputError(f"{cell}, but data.{key} needs {needed} in every row.")
    raw.reserved = [*raw.reserved, *raw.roles.values()]


def read_times(table: Table, name: str, column: ScaledColumn) -> np.ndarray:
    """[N] float64 for data.time."""
    cells = Cells(table, name)
    try:
        times = column.read(cells, Diagnostics())
    except TableError as error:  # Its hints are for inputs.
        raise InputError(str(error)) from None
    if np.isnan(times).any():
        raise InputError(
            f"{cells.first(np.isnan(times))}, but data.time needs a value in every row."
        )
    return times


def _from_pair(x: Any, y: Any, settings: DataSettings, held_out: bool) -> RawSplit:
    inputs = as_inputs(x, "X", images=bool(settings.image_size or settings.augment))
    if is_frame(y):
        targets = from_frame(y, "y")
    elif hasattr(y, "iloc") or hasattr(y, "to_arrow"):  # A Series of pandas or Polars.
        targets = from_columns("y", ["target" if y.name in (None, "") else y.name], [y])
    else:
        values = as_array(y, "y")
        values = values.reshape(len(values), -1)
        targets = from_columns("y", datasets.target_names(values.shape[1]), values.T)
    if len(inputs) != len(targets):
        raise InputError(f"X has {len(inputs):,} examples, but y has {len(targets):,}.")
    _declare(targets, settings)
    raw = RawSplit(inputs, targets)
    if isinstance(inputs, Table):
        _declare(inputs, settings)
        leaked = [name for name in targets.columns if name in inputs.columns]
        if same := [n for n in leaked if inputs.columns[n].equals(targets.columns[n])]:
            raise InputError(f"X holds the target {quoted(same[0])} too. Drop it from X.")
        _read_roles(raw, inputs, settings, held_out)
    return raw


def _arrays_by_split(arrays: NamedArrays) -> dict[str, NamedArrays]:
    """Sorts x_train, test_labels and so on into their splits."""
    found: dict[str, NamedArrays] = {}
    for key, array in arrays.items():
        words = re.split(r"[_ -]", key)
        split = next(filter(None, map(split_name, words)), "")
        name = "_".join(word for word in words if not split_name(word)) if split else key
        found.setdefault(split, NamedArrays())[name] = array
    unnamed = found.pop("", NamedArrays())
    return found or {"train": unnamed}


def _from_named_arrays(arrays: NamedArrays, settings: DataSettings, held_out: bool) -> RawSplit:
    names = [str(key) for key in target_keys(settings)]
    names = names or [name for name in arrays if name.lower() in TARGET_NAMES]
    if len(names) != 1 or names[0] not in arrays:
        raise InputError(f"Set data.target to the array of targets, one of {listed(arrays)}.")
    roles = {n: arrays[n] for n in map(str, settings.roles().values()) if n in arrays}
    rest = {name: array for name, array in arrays.items() if name not in (*names, *roles)}
    plain = settings.model_copy(update=dict.fromkeys(settings.roles()))
    raw = _from_pair(rest[input_array(rest)], arrays[names[0]], plain, held_out)
    for key, name in settings.roles().items():
        shape = roles[str(name)].shape if str(name) in roles else None
        if shape != (len(raw.targets),) and (shape is not None or key == "group" or not held_out):
            raise InputError(
                f"data.{key} must name an array with a value per example: {listed(arrays)}."
            )
    if roles:
        _read_roles(raw, from_columns("the arrays", roles, roles.values()), settings, held_out)
    return raw
