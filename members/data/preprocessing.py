"""The preprocessing that travels with a model, and turns new inputs into batches."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
from pydantic import ValidationError

from analysis.io.delimited import ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.source import Source
from analysis.io.table import Table, from_columns, is_frame
from analysis.io.text import counted, listed, quoted
from members.data import datasets
from members.data.arrays import ArrayEncoder, as_array
from members.data.base import Split
from members.data.encoder import EncodedSplit
from members.data.files import LabelledImages, NamedArrays
from members.data.images.encoder import ImageEncoder
from members.data.images.paths import listed_images, only_path_column
from members.data.images.pixels import as_levels
from members.data.images.sources import ImageFiles, ImagePixels
from members.data.multimodal import MultimodalEncoder
from members.data.settings import BUILT_IN, MEMORY, DataSettings
from members.data.sources import input_array, open_place, read_whole
from members.data.splitting import subsample
from members.data.tabular.encoder import TableEncoder
from members.data.tabular.inputs import as_table
from members.data.tabular.numbers import finite_numbers
from members.data.text import TextEncoder

FORMAT = 3
AnyEncoder = (
    TableEncoder
    | ArrayEncoder
    | ImageEncoder
    | TextEncoder
    | MultimodalEncoder
    | datasets.DatasetEncoder
)
_ENCODERS = {kind.model_fields["kind"].default: kind for kind in get_args(AnyEncoder)}


@dataclass
class Examples:
    """Inputs in the form that the encoder takes, and the `rows` of them that are meant."""

    inputs: Any
    rows: range
    columns: Table | None = None
    files: list[str] | None = None
    """This and `columns` are as in Prepared, and hold only the rows that are meant."""

    def part(self, rows: range) -> "Examples":
        """Some rows, of examples that are not a part themselves."""
        if rows == self.rows:
            return self
        columns = None if self.columns is None else self.columns.slice(rows.start, len(rows))
        if columns is not None and self.inputs is self.columns:
            columns.is_last = columns.is_last and rows.stop == self.rows.stop
            return Examples(columns, range(len(rows)), columns)
        files = None if self.files is None else self.files[rows.start : rows.stop]
        return replace(self, rows=rows, columns=columns, files=files)


@dataclass
class Prepared:
    split: Split
    """The examples in the order given. Its targets are placeholders."""
    encoded: EncodedSplit
    """The same, before any backbone."""
    warnings: list[str]
    columns: Table | None = None
    """The input as it was read, or what is known of each image."""
    files: list[str] | None = None
    """Each example's file, for a folder of images."""
    doubts: list[str] = field(default_factory=list)
    """Those of the warnings that say that a value may have been misread."""
    warned_rows: dict[str, np.ndarray] = field(default_factory=dict)
    """The rows that a warning is about, unless it is about all."""

    @property
    def values(self) -> np.ndarray | None:
        """For a table, the [N, columns] that its schema decoded."""
        return getattr(self.encoded, "values", None)

    def kept(self, keys: Sequence[str]) -> dict[str, Any]:
        """The columns that tell the examples apart: their files, and those asked for."""
        found: dict[str, Any] = {} if self.files is None else {"file": self.files}
        for key in keys:
            if self.columns is None:
                raise InputError(f"Cannot keep {quoted(key)}: this input has no columns.")
            name = self.columns.find(key, "keep")
            found[name] = self.columns.columns[name]
        return found


@dataclass
class Preprocessor:
    encoder: AnyEncoder
    legacy: bool = False
    """Whether it was fitted by the rules of format 1. Not stored."""
    released: bool = False
    """Whether by those of format 2 or 1. Not stored."""

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self.encoder.model_dump(mode="json")}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields = dict(stored)
        version = fields.pop("format", None)
        if isinstance(version, int) and version > FORMAT:
            raise InputError(
                f"The model's preprocessing has format {version}, and this Ensemblage reads up "
                f"to {FORMAT}. Upgrade Ensemblage."
            )
        try:
            return cls(_ENCODERS[fields["kind"]].model_validate(fields))
        except (KeyError, TypeError, ValidationError):
            raise InputError("The model's stored preprocessing is damaged.") from None

    def prepare(
        self, raw: Any, settings: DataSettings | None = None, diagnostics: Diagnostics | None = None
    ) -> Prepared:
        """Encodes a path, DataFrame, array, Dataset or `file.py:function` as training did.

        With the training `settings`, the inputs are also limited, held and augmented as its own.
        The chunks of one source share their `diagnostics`.
        """
        diagnostics = Diagnostics() if diagnostics is None else diagnostics
        diagnostics.rows = {}
        settings = settings or _for_predicting()
        if isinstance(raw, str | os.PathLike):
            raw = self.open(os.fspath(raw), settings, diagnostics)
        examples = raw if isinstance(raw, Examples) else self.examples(raw, diagnostics)
        rows = np.arange(examples.rows.start, examples.rows.stop)
        if settings.limit is not None:
            rows = subsample(rows, np.zeros_like(rows), settings.limit, settings.split_seed)
        split = self.encoder.encode(examples.inputs, rows, settings, diagnostics)
        return Prepared(
            split=split,
            encoded=split,
            warnings=diagnostics.warnings,
            columns=examples.columns,
            files=examples.files,
            doubts=diagnostics.doubts,
            warned_rows=diagnostics.rows,
        )

    def examples(self, raw: Any, diagnostics: Diagnostics) -> Examples:
        """Finds the inputs in what `open` returned, or in what was given in Python."""
        raw = read_whole(raw)
        if isinstance(raw, Table):
            self._warn_of_reading(raw, diagnostics)
        by_name = getattr(self.encoder, "structure", "tensor") != "tensor"
        if isinstance(raw, NamedArrays) and not by_name:
            raw = raw[input_array(raw)]
        if isinstance(raw, LabelledImages) and isinstance(self.encoder, MultimodalEncoder):
            raw = raw.as_table()
        files = columns = None
        if isinstance(raw, LabelledImages):
            if isinstance(self.encoder, datasets.DatasetEncoder):
                raise InputError(
                    "The model was trained on a Dataset, whose transforms are not stored. Give "
                    "the images as a Dataset too, such as file.py:function returns."
                )
            if isinstance(raw.images, ImageFiles):
                files = raw.columns.columns["file"].to_pylist()
            inputs: Any = raw.images
            columns = raw.columns
        elif isinstance(self.encoder, TableEncoder | MultimodalEncoder):
            inputs = columns = as_table(raw)
        elif isinstance(self.encoder, TextEncoder):
            inputs = columns = _as_texts(raw)
        elif isinstance(self.encoder, ImageEncoder) and (isinstance(raw, Table) or is_frame(raw)):
            inputs = columns = as_table(raw)
            if name := only_path_column(columns, list(columns.columns), "Keep one such column."):
                inputs, files = listed_images(columns, name), columns.columns[name].to_pylist()
        elif isinstance(self.encoder, ImageEncoder):
            inputs = _as_images(raw, self.encoder)
        elif isinstance(self.encoder, ArrayEncoder):
            inputs = _as_examples(raw, self.encoder.shape)
        else:
            inputs = _as_dataset(raw, self.encoder)
        if len(inputs) == 0:
            raise InputError("The input has no rows.")
        return Examples(inputs, range(len(inputs)), columns, files)

    def input_columns(self) -> list[str]:
        """The columns of the user's table that the model reads. A text or an image is one."""
        if isinstance(self.encoder, TableEncoder):
            return [column.name for column in self.encoder.columns]
        if isinstance(self.encoder, TextEncoder | MultimodalEncoder):
            return self.encoder.layout
        return []

    def needed(self, source: Source, keep: Sequence[str] = ()) -> list[str] | None:
        """The columns that the model uses, and those to `keep`. None for all."""
        encoder = self.encoder
        needed = (
            encoder.needed(source)
            if isinstance(encoder, TableEncoder | MultimodalEncoder)
            else None
        )
        if needed is None:
            return None
        names = source.header()
        kept = [names.find(key, "keep") for key in keep]
        # A position among fewer columns would be another column.
        by_name = all(names.match(str(key)) for key in keep)
        return list(dict.fromkeys([*needed, *kept])) if by_name else None

    def open(
        self, place: str, settings: DataSettings, diagnostics: Diagnostics, stream: bool = False
    ) -> Any:
        """Reads a file, folder, URI or function in the light of the training file.

        With `stream`, a table in files is left unread, as a Source.
        """
        encoder = self.encoder
        options = ReadOptions()
        if isinstance(encoder, TableEncoder | TextEncoder | MultimodalEncoder):
            options = _as_in_training(encoder)
        if isinstance(encoder, TextEncoder) and " " in place and not os.path.exists(place):
            raise InputError(f"There is no file {quoted(place)}. In Python, give texts as a list.")
        # A file may be called like a built-in source.
        place_or_file = f"./{place}" if place in BUILT_IN else place
        found = open_place(place_or_file, settings, options, diagnostics, stream=True)
        if type(found) is dict and set(found) <= {"train", "validation", "test"}:
            if len(found) > 1:
                raise InputError(f"{place} holds the splits {listed(found)}. Give one of them.")
            (found,) = found.values()
        return found if stream else read_whole(found)

    def _warn_of_reading(self, table: Table, diagnostics: Diagnostics) -> None:
        encoder = self.encoder
        had_no_names = isinstance(encoder, TableEncoder) and not encoder.named
        if had_no_names and table.header_line and table.named:
            diagnostics.warn(
                f"{table.source}: took {listed(table.columns, 3)} for a header. Training had "
                "none, so the columns match by position."
            )
        if table.empty_rows and table.is_last:
            diagnostics.warn(
                f"{table.source}: skipped {counted(table.empty_rows, 'empty row')}. To match "
                "predictions to rows, keep a column that tells them apart."
            )


@functools.cache
def _for_predicting() -> DataSettings:
    """Images are decoded batch by batch, so that any number of them can be predicted."""
    return DataSettings(source=MEMORY, memory_gb=0)


def _as_in_training(encoder: TableEncoder | TextEncoder | MultimodalEncoder) -> ReadOptions:
    """What the training file suggests about a new one, which may yet be saved another way."""
    usual = ReadOptions()
    separator, encoding = encoder.reading["separator"] or ",", encoder.reading["encoding"] or "utf"
    separators = separator.strip(usual.separators) + usual.separators
    return ReadOptions(
        expected=encoder.layout * encoder.named,
        code_page=None if encoding.lower().startswith(("utf", "ascii")) else encoding,
        separators=separators if isinstance(encoder, TableEncoder) else separators.strip(" "),
    )


def _as_texts(raw: Any) -> Table:
    """A list, array or Series of strings is a column, where for a table it would be a row."""
    if not isinstance(raw, Table | Mapping) and not is_frame(raw) and np.ndim(raw) == 1:
        if all(isinstance(text, str) or text is None or text != text for text in raw):
            return from_columns("the input", ["0"], [list(raw)])
        if not hasattr(raw, "iloc") and not all(isinstance(row, Mapping) for row in raw):
            raise InputError("The model was trained on text: give a table or a list of strings.")
    return as_table(raw)


def _as_images(raw: Any, encoder: ImageEncoder) -> Any:
    if isinstance(raw, list) and raw and all(isinstance(f, str | os.PathLike) for f in raw):
        return ImageFiles([Path(file) for file in raw])
    array = as_array(raw, "the input")
    channels, height, width = encoder.shape
    colour = array.ndim == 3 and channels == 3 and bool({array.shape[0], array.shape[2]} & {3, 4})
    if array.ndim == 2 or colour or array.shape == (height, width, 1):
        array = array[None]
    array = as_levels(array, encoder.dtype or "uint8")
    return ImagePixels(array) if ImagePixels.accepts(array, any_depth=True) else array


def _as_examples(raw: Any, shape: list[int]) -> np.ndarray:
    """An array with the examples along its first axis."""
    if isinstance(raw, Table) or is_frame(raw):
        table = as_table(raw)
        raw = np.stack([finite_numbers(table, name) for name in table.columns], axis=1)
    array = as_array(raw, "the input")
    if array.dtype.kind not in "biuf":
        raise InputError(f"The model was trained on numbers, not on {array.dtype}.")
    if array.ndim == 1 and shape == [1]:
        return array[:, None]
    return array[None] if list(array.shape) == shape else array


def _as_dataset(raw: Any, encoder: datasets.DatasetEncoder) -> Any:
    if not isinstance(raw, Table) and not is_frame(raw) and datasets.is_dataset(raw):
        return raw
    if isinstance(raw, list):
        return raw
    if encoder.structure == "tensor":
        return _as_examples(raw, encoder.shapes["0"])
    if isinstance(raw, tuple):
        raw = {str(place): value for place, value in enumerate(raw)}
    elif isinstance(raw, Mapping):
        raw = {key.removeprefix("arr_"): value for key, value in raw.items()}
    if not isinstance(raw, Mapping) or any(key not in raw for key in encoder.shapes):
        raise InputError(
            f"The model needs a Dataset, or an array for each of {listed(encoder.shapes)}."
        )
    arrays = {key: _as_examples(raw[key], shape) for key, shape in encoder.shapes.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        raise InputError("The input's arrays differ in length.")
    rows = zip(*arrays.values(), strict=True)
    return [encoder.arranged(dict(zip(arrays, row, strict=True))) for row in rows]
