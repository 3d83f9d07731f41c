"""The targets of a multi-label task."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import MISSING_LABELS, Table
from analysis.io.text import counted, listed, quoted
from analysis.provenance import Provenance
from members.data.base import DataInfo, Split
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.tabular.lookalikes import lookalikes, respellings
from members.data.targets.base import MAX_CLASSES, ChunkReader, Targets, TargetType, require_columns
from members.data.targets.tags import Tags, holds_tags

_ZERO, _ONE = ("0", "0.0", "false"), ("1", "1.0", "true")


class Labels(TargetType):
    """[N, L] int8 of 0 and 1, with -1 for a missing value."""

    task = "multilabel"

    def read(
        self, raw_splits: dict[str, RawSplit], settings: DataSettings, diagnostics: Diagnostics
    ) -> Targets:
        train, separator = _named(raw_splits["train"]), settings.tag_separator
        if holds_tags(train, separator):
            names = _tag_names([raw.targets for raw in raw_splits.values()], separator, diagnostics)
        elif separator is not None:
            raise InputError(
                f"data.tag_separator is for one column of tags, not {len(train.columns)} targets."
            )
        else:
            names = list(train.columns)
        if len(names) < 2:
            raise InputError(
                f"data.task=multilabel needs two labels or more; found {listed(names) or 0}. List "
                "several 0/1 columns in data.target, or set data.tag_separator for one of tags."
            )
        diagnostics.note(f"Any of {len(names):,} labels: {listed(names, 10)} (data.task).")
        values = {}
        for key, raw in raw_splits.items():
            values[key], _ = _labels(raw, names, separator, diagnostics)
        return Targets(self, names, values)

    def match(
        self, raw: RawSplit, info: DataInfo, settings: DataSettings, diagnostics: Diagnostics
    ) -> tuple[np.ndarray, np.ndarray]:
        return _labels(raw, info.names, settings.tag_separator, diagnostics)

    def known(self, values: np.ndarray) -> np.ndarray:
        return values.min(axis=1) >= 0

    def chunk_reader(
        self,
        samples: dict[str, RawSplit],
        origin: str,
        targets: Targets,
        settings: DataSettings,
        diagnostics: Diagnostics,
    ) -> ChunkReader:
        def read(raw: RawSplit) -> np.ndarray:
            values, unknown = _labels(raw, targets.names, settings.tag_separator, Diagnostics())
            if unknown.any():
                cell = raw.targets.cell(next(iter(raw.targets.columns)), int(unknown.argmax()))
                raise InputError(f"{cell}: a new tag, so the file changed meanwhile.")
            return values

        return read

    def names_in(self, table: Table, settings: DataSettings) -> tuple[np.ndarray, pa.Array] | None:
        if not holds_tags(table, settings.tag_separator):
            return None
        tags = Tags.of(replace(table, missing=settings.missing), settings.tag_separator)
        # An empty cell counts too, so that the sample has one to warn of.
        empty = np.flatnonzero(tags.empty)[:1]
        words = pa.concat_arrays([tags.words, pa.array([""] * len(empty), tags.words.type)])
        return np.concatenate([tags.rows, empty]), words

    def explain_missing(self, raw: RawSplit, rows: np.ndarray) -> str:
        if len(raw.targets.columns) == 1:
            return ""
        return " A row needs all of its labels. If an empty cell means 0, write 0."

    def training_warning(self, train: np.ndarray, info: DataInfo) -> str | None:
        constant = np.flatnonzero(train.min(axis=0) == train.max(axis=0))
        if not len(constant):
            return None
        return f"No training example, or every one, has {listed(info.names[c] for c in constant)}."

    def test_provenance(
        self, provenance: Provenance, splits: Mapping[str, Split], info: DataInfo
    ) -> Provenance:
        found = {name: split.targets.any(axis=0) for name, split in splits.items()}
        new = np.flatnonzero(found["test"] & ~found["train"] & ~found["validation"])
        return replace(provenance, new_classes=tuple(new.tolist()))


def _named(raw: RawSplit) -> Table:
    """The targets, under the names of a Dataset's `classes` if it has one for each column."""
    table = raw.targets
    if raw.classes is None or not 1 < len(table.columns) == len(raw.classes):
        return table
    return replace(table, columns=dict(zip(raw.classes, table.columns.values(), strict=True)))


def _tag_names(tables: list[Table], separator: str | None, diagnostics: Diagnostics) -> list[str]:
    """The sorted tags of all splits, as the first spells them."""
    train, *others = (Tags.of(table, separator) for table in tables)
    names = set(train.distinct())
    for tags in others:
        names |= set(tags.distinct()) - set(respellings(tags.distinct(), train.distinct()))
    if len(names) > MAX_CLASSES:
        raise InputError(f"The target has {len(names):,} tags; the limit is {MAX_CLASSES:,}.")
    pair = lookalikes(sorted(names))
    if pair:
        diagnostics.warn(f"The tags {quoted(pair[0])} and {quoted(pair[1])} count as two labels.")
    if separator is not None and len(np.unique(train.rows)) == len(train.rows):
        diagnostics.warn(
            f"No row has two tags with {quoted(separator)} between them (data.tag_separator)."
        )
    return sorted(names)


def _labels(
    raw: RawSplit, names: list[str], separator: str | None, diagnostics: Diagnostics
) -> tuple[np.ndarray, np.ndarray]:
    """The [N, L] labels, and [N] whether a row has a tag that is not among the names."""
    table = _named(raw)
    if holds_tags(table, separator):
        return _from_tags(table, names, separator, diagnostics)
    require_columns(table, len(names))
    columns = [_zeros_and_ones(table, name) for name in _in_order(table, names, diagnostics)]
    return np.stack(columns, axis=1), np.zeros(len(table), bool)


def _from_tags(
    table: Table, names: list[str], separator: str | None, diagnostics: Diagnostics
) -> tuple[np.ndarray, np.ndarray]:
    tags = Tags.of(table, separator, names)
    if not len(tags.words) and not table.first_row and table.is_last and tags.empty.any():
        raise InputError(f"No row of {table.source} has a tag. Is it unlabelled?")
    coded = tags.words.dictionary_encode()
    words = coded.dictionary.to_pylist()
    index, matches = {name: place for place, name in enumerate(names)}, respellings(words, names)
    of_words = np.array([index.get(matches.get(word, word), -1) for word in words], np.int64)
    places = of_words[coded.indices.to_numpy()]
    values, unknown = np.zeros((len(table), len(names)), np.int8), np.zeros(len(table), bool)
    values[tags.rows[places >= 0], places[places >= 0]] = 1
    values[tags.missing] = -1
    unknown[tags.rows[places < 0]] = True
    if unknown.any():
        others = listed(word for word, place in zip(words, of_words, strict=True) if place < 0)
        if of_words.max() < 0:
            raise InputError(
                f"The tags in {table.source} ({others}) are unlike all the model's labels "
                f"({listed(names)}). Spell and separate them alike."
            )
        diagnostics.warn(
            f"{table.source}: the model lacks, and so always misses, tags of "
            f"{counted(unknown.sum(), 'row')}: {others}. No figure counts those tags."
        )
    if tags.empty.any():
        diagnostics.warn(
            f"{table.source}: an empty cell of tags counts as a row that has none. If such rows "
            'are unlabelled, list "" in data.missing.'
        )
    return values, unknown


def _in_order(table: Table, names: list[str], diagnostics: Diagnostics) -> list[str]:
    """The column of each label: by name, or by position where no column has a label's name."""
    found = [table.match(name) for name in names]
    absent = [name for name, column in zip(names, found, strict=True) if column is None]
    if not absent:
        return list(map(str, found))
    if len(absent) < len(names):
        raise InputError(f"{table.source} has no column for the label {listed(absent)}.")
    if table.named:
        diagnostics.warn(
            f"{table.source}: {listed(table.columns, 3)} are taken, in order, for the labels "
            f"{listed(names, 3)}."
        )
    return list(table.columns)


def _zeros_and_ones(table: Table, name: str) -> np.ndarray:
    """[N] int8, with -1 where the cell is missing."""
    text = pc.utf8_lower(table.text(name, MISSING_LABELS))
    is_one, is_zero = (np.asarray(pc.is_in(text, pa.array(s, text.type))) for s in (_ONE, _ZERO))
    wrong = np.asarray(text.is_valid()) & ~is_one & ~is_zero
    if wrong.any():
        raise InputError(
            f"{table.cell(name, int(wrong.argmax()))}, but data.task=multilabel needs 0 or 1, or "
            "false or true."
        )
    return np.select([is_one, is_zero], [1, 0], -1).astype(np.int8)
