"""Encodes the chosen rows into a store's arrays, and opens those again as splits.

Each array holds the training rows, then validation's, then test's.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.progress import progress
from analysis.io.source import Source, TableSource
from members.data import block_sampler
from members.data.base import SPLITS
from members.data.choosing import Choice
from members.data.disk.pieces import Mapper, Piece, map_here, piece_readers
from members.data.disk.survey import chunk_rows
from members.data.encoder import EncodedSplit
from members.data.raw_split import RawSplit
from members.data.repeats import seen_inputs
from members.data.settings import DataSettings
from members.data.store import Store, StoreWriter
from members.data.stored_split import OneHotLayout, Shuffle, StoredFeatures, StoredSplit
from members.data.tabular.encoder import TableEncoder
from members.data.targets import Targets
from members.seeds import derive_seed

_BY_ROW = ("numbers", "codes", "identities", "rows", "targets", "weights", "groups")
_ROWS_AT_ONCE = 2**18
_TRAINING_VALUES = 65_536
"""So many training rows at least keep their decoded values, to describe the columns."""


class _EncodedPiece(NamedTuple):
    split: str
    places: np.ndarray
    """In the split."""
    arrays: dict[str, np.ndarray]
    values: np.ndarray
    """Of those rows whose places have them."""
    said: Diagnostics


@dataclass
class _PieceEncoder:
    encoder: TableEncoder
    settings: DataSettings
    shuffles: dict[str, Shuffle]
    with_values: dict[str, int]
    """How many of each split's first rows keep their decoded values."""
    origin: str
    said: Diagnostics = field(default_factory=Diagnostics)

    def __call__(self, piece: Piece) -> _EncodedPiece:
        table = piece.table
        table.is_last = False  # A column that is empty here may have values elsewhere.
        # A rare category that the split left out of train is not the user's fault.
        said = self.said if piece.split == self.origin else Diagnostics()
        encoded = self.encoder.encode(table, np.arange(len(table)), self.settings, said)
        numbers, codes = one_hot_layout(self.encoder).compact(encoded.features)
        hashes = self.encoder.identities(encoded)
        assert hashes is not None and encoded.values is not None
        arrays = {"numbers": numbers, "codes": codes, "identities": hashes}
        places = _places(piece.first, len(table), self.shuffles.get(piece.split))
        values = encoded.values[places < self.with_values[piece.split]]
        return _EncodedPiece(piece.split, places, arrays, values, self.said)


def one_hot_layout(encoder: TableEncoder) -> OneHotLayout:
    columns = zip(encoder.columns, encoder.slices(), strict=True)
    spans = [(own.start, own.stop) for column, own in columns if column.kind == "category"]
    return OneHotLayout(encoder.width, spans)


class SplitWriter:
    """Makes room for all rows at once, and then takes them in any order."""

    def __init__(
        self,
        writer: StoreWriter,
        chosen: Choice,
        raw: Mapping[str, RawSplit],
        targets: Targets,
        encoder: TableEncoder,
        settings: DataSettings,
    ) -> None:
        self._chosen, self._raw, self._targets = chosen, raw, targets
        self._encoder, self._settings = encoder, settings
        self._sizes = {name: len(chosen[name][1]) for name in SPLITS}
        self._spans = _spans(self._sizes)
        # Rows that fit in one window stay in order, and so train exactly as they do in memory.
        window = block_sampler.BLOCK_ROWS * block_sampler.WINDOW_BLOCKS
        shuffled = SPLITS[:2] if self._sizes["train"] > window else ()
        self._shuffles = {
            name: Shuffle(self._sizes[name], derive_seed("shuffle", settings.split_seed, name))
            for name in shuffled
        }
        layout, train = one_hot_layout(encoder), targets.values["train"]
        rows: dict[str, np.ndarray] = {
            "numbers": np.zeros(layout.numbers, np.float32),
            "codes": np.zeros(len(layout.spans), layout.code_type),
            "identities": np.zeros((), np.uint64),
            "rows": np.zeros((), np.int64),
            "targets": np.zeros(train.shape[1:], train.dtype),
        }
        if raw["train"].weights is not None:
            rows["weights"] = np.zeros((), np.float64)
        if raw["train"].groups is not None:
            rows["groups"] = np.zeros((), np.uint64)
        total = sum(self._sizes.values())
        self._with_values = dict(self._sizes)
        if self._shuffles:
            self._with_values["train"] = self._shuffles["train"].shard_end(_TRAINING_VALUES)
        of_values = 8 * len(encoder.columns) * sum(self._with_values.values())
        of_seen_inputs = 8 * self._spans["validation"][1]
        of_rows = total * sum(row.nbytes for row in rows.values())
        writer.require(of_rows + of_values + of_seen_inputs)
        self._writer = writer
        self._values = {
            name: writer.create(f"{name}_values", (count, len(encoder.columns)), np.float64)
            for name, count in self._with_values.items()
        }
        self._arrays = {
            name: writer.create(name, (total, *row.shape), row.dtype) for name, row in rows.items()
        }

    def write(
        self, sources: Mapping[str, Source], mapper: Mapper, diagnostics: Diagnostics
    ) -> dict[str, Any]:
        """Returns what `open_splits` needs to know."""
        with progress("Encoding", sum(self._sizes.values())) as advance:
            for origin, source in sources.items():
                for piece in self._encoded_pieces(origin, source, mapper):
                    self._put(piece.split, piece.places, piece.arrays)
                    values = self._values[piece.split]
                    values[piece.places[piece.places < len(values)]] = piece.values
                    diagnostics.merge(piece.said)
                    advance(len(piece.places))
        for name in SPLITS:
            self._put_roles(name)
        with progress("Shuffling", sum(self._sizes[name] for name in self._shuffles)) as advance:
            for name, shuffle in self._shuffles.items():
                own = slice(*self._spans[name])
                arrays = [array[own] for array in self._arrays.values()]
                shuffle.finish([*arrays, self._values[name]], advance)
        seen = seen_inputs({"train": self._arrays["identities"][: self._spans["validation"][1]]})
        assert seen is not None
        self._writer.append("seen_inputs", seen)
        origins = {name: self._raw[origin] for name, (origin, _) in self._chosen.items()}
        weighted = [name for name, raw in origins.items() if raw.weights is not None]
        return {"sizes": self._sizes, "shuffled": list(self._shuffles), "weighted": weighted}

    def _encoded_pieces(
        self, origin: str, source: Source, mapper: Mapper
    ) -> Iterator[_EncodedPiece]:
        chosen = {name: rows for name, (own, rows) in self._chosen.items() if own == origin}
        size = chunk_rows(max(len(source.names), self._encoder.width))
        count = len(self._targets.values[origin])
        readers = piece_readers(source, count, chosen, self._encoder.needed(source), size)
        encode = _PieceEncoder(
            self._encoder, self._settings, self._shuffles, self._with_values, origin
        )
        if isinstance(source, TableSource):  # Sending it would copy all of it.
            mapper = map_here
        return mapper(encode, readers, any(file.filesystem is None for file in source.files))

    def _put_roles(self, name: str) -> None:
        origin, chosen = self._chosen[name]
        raw = self._raw[origin]
        columns = {"targets": self._targets.values[origin], "groups": raw.groups}
        columns["weights"] = raw.weights
        for first in range(0, len(chosen), _ROWS_AT_ONCE):
            rows = chosen[first : first + _ROWS_AT_ONCE]
            own = {key: column[rows] for key, column in columns.items() if column is not None}
            places = _places(first, len(rows), self._shuffles.get(name))
            self._put(name, places, own | {"rows": rows})
        if raw.weights is None and "weights" in self._arrays:  # For when it trains too.
            weights = self._arrays["weights"]
            weights[slice(*self._spans[name])] = weights[slice(*self._spans["train"])].mean()

    def _put(self, name: str, places: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        for key, values in arrays.items():
            self._arrays[key][slice(*self._spans[name])][places] = values


def open_splits(store: Store, encoder: TableEncoder) -> dict[str, EncodedSplit]:
    about, layout = store.about["splits"], one_hot_layout(encoder)
    arrays = {name: store[name] for name in _BY_ROW if name in store}

    def split_of(name: str, start: int, stop: int) -> StoredSplit:
        own = {key: array.rows(start, stop) for key, array in arrays.items()}
        features = StoredFeatures(own["numbers"], own["codes"], layout)
        split = StoredSplit(features, own["identities"])
        split.targets, split.rows, split.groups = own["targets"], own["rows"], own.get("groups")
        split.weights = own["weights"] if name in about["weighted"] else None
        split.values = store[f"{name}_values"]
        split.is_shuffled = name in about["shuffled"]
        return split

    spans = _spans(about["sizes"])
    splits = {name: split_of(name, *span) for name, span in spans.items()}
    splits["train"].pool = split_of("train", 0, spans["validation"][1])
    return dict(splits)


def _places(first: int, count: int, shuffle: Shuffle | None) -> np.ndarray:
    """Where in their split the rows lie that come after so many others in the source."""
    arrivals = np.arange(first, first + count)
    return arrivals if shuffle is None else shuffle.places(arrivals)


def _spans(sizes: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    bounds = itertools.accumulate((sizes[name] for name in SPLITS), initial=0)
    return dict(zip(SPLITS, itertools.pairwise(bounds), strict=True))
