"""What is learnt of a table before it is encoded: a sample, and each row's target and roles."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.diagnostics import Diagnostics
from analysis.io.progress import progress
from analysis.io.source import Source
from analysis.io.table import Table, concatenated
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.sources import as_raw_split, read_times
from members.data.store import StoreWriter
from members.data.targets import MAX_CLASSES, Targets, names_in

SAMPLE_ROWS = 2**18
_FEWEST_SAMPLE_ROWS, _SAMPLE_CELLS, _CHUNK_CELLS = 2**12, 2**23, 2**21
_RowsAndLabels = tuple[np.ndarray, pa.Array]


@dataclass
class Survey:
    rows: int
    sample: Table
    """Rows drawn at random, in their order; all of a small table."""
    labelled: Table
    """The sample, and a row for each label that it lacks."""


def chunk_rows(columns: int) -> int:
    return int(np.clip(_CHUNK_CELLS // columns, 256, 2**16))


def survey(source: Source, targets: list[str], settings: DataSettings) -> Survey:
    """Reads the source once. `targets` are the names of those columns."""
    size = min(SAMPLE_ROWS, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_CELLS // len(source.names)))
    reservoir, labels = _Reservoir(size), _FirstLabels(targets, settings)
    rows = 0
    with progress(f"Reading {source.name}", source.rows) as advance:
        for chunk in source.chunks(size=chunk_rows(len(source.names))):
            reservoir.add(chunk)
            labels.add(chunk)
            rows += len(chunk)
            advance(len(chunk))
    sample = reservoir.table()
    return Survey(rows, sample, labels.added_to(sample))


class _Reservoir:
    """Keeps the rows that draw the lowest keys, whatever the chunks that they come in."""

    def __init__(self, size: int) -> None:
        self._size, self._rng, self._highest = size, np.random.RandomState(0), 1.0
        self._tables: list[Table] = []
        self._keys: list[np.ndarray] = []

    def add(self, chunk: Table) -> None:
        keys = self._rng.random_sample(len(chunk))
        rows = np.flatnonzero(keys <= self._highest)
        self._tables.append(chunk.take(rows))
        self._keys.append(keys[rows])
        if sum(map(len, self._keys)) > 1.5 * self._size:
            self.table()

    def table(self) -> Table:
        table, keys = concatenated(self._tables), np.concatenate(self._keys)
        self._tables = []
        if len(keys) > self._size:
            self._highest = np.partition(keys, self._size - 1)[self._size - 1]
            kept = np.flatnonzero(keys <= self._highest)
            table, keys = table.take(kept), keys[kept]
        self._tables, self._keys = [table], [keys]
        return table


class _FirstLabels:
    """Keeps the first row with each class or tag, until they are too many."""

    def __init__(self, targets: list[str], settings: DataSettings) -> None:
        self._targets, self._settings = targets, settings
        self._tables: list[Table] = []
        self._labels: pa.Array | None = None

    def add(self, chunk: Table) -> None:
        if self._labels is not None and len(self._labels) > MAX_CLASSES + 100:
            return
        found = self._first_rows(chunk, self._labels)
        if found is not None:
            rows, new = found
            self._tables.append(chunk.take(rows))
            self._labels = new if self._labels is None else pa.concat_arrays([self._labels, new])

    def added_to(self, sample: Table) -> Table:
        in_sample = names_in(sample.select(self._targets), self._settings)
        if in_sample is None or not self._tables:
            return sample
        table = concatenated(self._tables)
        absent = self._first_rows(table, in_sample[1])
        return sample if absent is None else concatenated([sample, table.take(absent[0])])

    def _first_rows(self, table: Table, known: pa.Array | None) -> _RowsAndLabels | None:
        """The labels that are not `known`, with the rows that first have them."""
        found = names_in(table.select(self._targets), self._settings)
        if found is None:
            return None
        rows, labels = found
        new = labels.unique()
        if known is not None:
            new = new.filter(pc.invert(pc.is_in(new, known)))
        if not len(new):
            return None
        return np.unique(rows[pc.index_in(new, labels).to_numpy()]), new


def read_roles(
    source: Source,
    origin: str,
    samples: dict[str, RawSplit],
    targets: Targets,
    settings: DataSettings,
    writer: StoreWriter,
    diagnostics: Diagnostics,
) -> tuple[RawSplit, np.ndarray]:
    """The sample's RawSplit with the groups, weights and times of all rows, and all targets.

    They are mapped from arrays of the writer's, whose names start with `origin`.

    Args:
        samples: By origin, with every label.
        targets: Of those samples.
    """
    sample = samples[origin]
    names = list(sample.targets.columns)
    by_name = {key: sample.roles.get(key) for key in settings.roles()}
    by_name["time"] = None  # One chunk's dates may not tell day from month.
    settings = settings.model_copy(update={"target": names, "categorical": [], **by_name})
    read_chunk = targets.type.chunk_reader(samples, origin, targets, settings, diagnostics)
    with progress(f"Reading the targets of {source.name}", source.rows) as advance:
        for chunk in source.chunks(list(dict.fromkeys(sample.reserved))):
            raw = as_raw_split(chunk, settings)
            values = read_chunk(raw)
            if sample.time_column is not None:
                raw.times = read_times(chunk, sample.roles["time"], sample.time_column)
            groups = None if raw.groups is None else _hashes(raw.groups)
            found = {
                "targets": values,
                "groups": groups,
                "weights": raw.weights,
                "times": raw.times,
            }
            for key, column in found.items():
                if column is not None:
                    writer.append(f"{origin}_{key}", column)
            advance(len(chunk))
    whole = {key: writer[f"{origin}_{key}"] for key, column in found.items() if column is not None}
    values = whole.pop("targets")
    return replace(sample, **whole), values  # type: ignore[arg-type]


def _hashes(words: np.ndarray) -> np.ndarray:
    """[n] uint64, since the distinct groups alone may be too many for memory."""
    from pandas.util import hash_array

    return np.asarray(hash_array(words))
