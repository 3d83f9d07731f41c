"""Rows whose texts or image go through a backbone, while their other columns go to its head."""

from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.source import Source
from analysis.io.table import Table
from analysis.io.text import counted, listed, quoted
from members.data.base import Inputs
from members.data.encoder import EncodedSplit, Encoder, FitOptions, digest_each, hash_rows
from members.data.images.cells import CellImages
from members.data.images.encoder import ImageEncoder
from members.data.images.paths import only_path_column
from members.data.images.sources import holds_images
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.tabular.encoder import TableEncoder
from members.data.text import TextSplit, note_texts, text_columns


class MultimodalEncoder(Encoder):
    kind: Literal["multimodal"] = "multimodal"
    contents: list[str]
    """The columns that a backbone reads: any number of texts, or one image."""
    images: ImageEncoder | None = None
    table: TableEncoder | None = None
    """Of the other columns, with data.use_columns."""
    gain: float = 1.0
    """On their features, so that a head does not overlook a few among a backbone's hundreds."""
    targets: list[str]
    reading: dict[str, Any]
    """The training file's separator, encoding, and declared missing values."""

    @classmethod
    def fit(
        cls,
        raw: RawSplit,
        rows: np.ndarray,
        settings: DataSettings,
        diagnostics: Diagnostics,
        options: FitOptions,
    ) -> Self:
        table, targets = raw.inputs, list(raw.targets.columns)
        if not isinstance(table, Table) or not table.named:
            key = "use_columns" if settings.use_columns else "text"
            raise InputError(f"data.{key} needs a table whose columns have names.")
        dropped = [table.find(key, "data.drop") for key in settings.drop]
        images = None
        if settings.text is not None:
            contents = text_columns(table, raw.reserved, settings)
            unused = [] if settings.use_columns else _others(table, raw.reserved, dropped, contents)
            note_texts(contents, unused, diagnostics)
        else:
            contents = [_image_column(table, _others(table, raw.reserved, dropped))]
            diagnostics.note(f"Images: {quoted(contents[0])}.")
            images = _fit_images(table, contents[0], rows, settings, diagnostics, options)
        others = None
        if settings.use_columns and _others(table, raw.reserved, dropped, contents):
            reserved, one_hot = [*raw.reserved, *contents], options._replace(embed=False)
            others = TableEncoder.fit(
                table, rows, reserved, targets, settings, diagnostics, one_hot
            )
        elif settings.use_columns:
            diagnostics.warn(f"data.use_columns: {table.source} has no other column to use.")
        return cls(
            contents=contents,
            images=images,
            table=others,
            gain=1.0 if others is None else _gain(len(others.columns)),
            targets=[name for name in targets if name in raw.reserved],
            reading={
                "separator": table.separator,
                "encoding": table.encoding,
                "missing": settings.missing,
            },
        )

    @property
    def named(self) -> bool:
        return True

    @property
    def layout(self) -> list[str]:
        """The columns in use."""
        others = [] if self.table is None else [column.name for column in self.table.columns]
        return [*self.contents, *others]

    def input_shape(self) -> list[int]:
        """That of a split's `columns`."""
        return [len(self.contents) + (0 if self.table is None else self.table.input_shape()[0])]

    def encode(
        self, inputs: Any, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> "MultimodalSplit":
        if not isinstance(inputs, Table) or not inputs.named:
            raise InputError(f"The model needs a table with the columns {listed(self.layout, 20)}.")
        contents, missing = [], []
        for column in self.contents:
            name = inputs.match(column)
            if name is None:
                raise InputError(f"{inputs.source} lacks the column {quoted(column)}.")
            content, absent = self._content(inputs, name, rows, settings, diagnostics)
            contents.append(content)
            missing.append(absent)
            if absent.any():
                what = counted(absent.sum(), "text" if self.images is None else "image")
                message = f"{inputs.source}: {what} missing in {quoted(name)}."
                diagnostics.warn(message, np.flatnonzero(absent), topic=("missing", name))
        columns = np.stack(missing, axis=1).astype(np.float32)
        if self.table is not None:
            features = self.table.encode(inputs, rows, settings, diagnostics).features
            columns = np.concatenate([columns, self.gain * features], axis=1)
        return MultimodalSplit(contents, columns)

    def needed(self, source: Source) -> list[str] | None:
        """The columns to read of a source. None for all, so that `encode` names what it lacks."""
        found = list(map(source.header().match, self.layout))
        return None if None in found else [name for name in found if name is not None]

    def _content(
        self,
        table: Table,
        name: str,
        rows: np.ndarray,
        settings: DataSettings,
        diagnostics: Diagnostics,
    ) -> tuple[EncodedSplit, np.ndarray]:
        """One column's texts or images, and [n] whether each is missing."""
        if self.images is None:
            texts = table.text(name, missing=[""]).take(rows)
            return TextSplit(texts.fill_null("")), texts.is_null().to_numpy(zero_copy_only=False)
        images = CellImages(table, name, rows)
        every = np.arange(len(rows))
        return self.images.encode(images, every, settings, diagnostics), ~images.present


class MultimodalSplit(EncodedSplit):
    """Members get it only through a backbone.

    Attributes:
        contents: The K splits of texts or images.
        columns: [N, K + F] 1 for each of those that is missing, then the other columns' features.
    """

    def __init__(self, contents: list[EncodedSplit], columns: np.ndarray) -> None:
        super().__init__(len(columns))
        self.contents, self.columns = contents, columns

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        raise InputError("With data.use_columns or data.text, every member needs a backbone.")

    def digests(self) -> np.ndarray:
        parts: list[Any] = [content.identities() for content in self.contents]
        return digest_each(np.stack([*parts, hash_rows(self.columns)], axis=1))


def is_multimodal(settings: DataSettings) -> bool:
    return settings.use_columns or len(settings.text_keys()) > 1


def _gain(columns: int) -> float:
    """Gives the columns together the variance of some 80 standardised features, within limits."""
    return float(np.clip(np.sqrt(80 / columns), 1, 4))


def _others(table: Table, *taken: list[str]) -> list[str]:
    return [name for name in table.columns if not any(name in names for names in taken)]


def _image_column(table: Table, names: list[str]) -> str:
    kinds = {name: table.columns[name].type for name in names}
    embedded = [
        name
        for name, kind in kinds.items()
        if kind in (pa.binary(), pa.large_binary()) or holds_images(pa.field(name, kind))
    ]
    found = next(iter(embedded), None)
    found = found or only_path_column(table, names, "Leave all but one out with data.drop.")
    if found is None:
        raise InputError(
            f"data.use_columns joins columns with text or images, but {table.source} has no column "
            "of images or their paths, and data.text is not set."
        )
    return found


def _fit_images(
    table: Table,
    name: str,
    rows: np.ndarray,
    settings: DataSettings,
    diagnostics: Diagnostics,
    options: FitOptions,
) -> ImageEncoder:
    images = CellImages(table, name, rows)
    present = np.flatnonzero(images.present)
    if not len(present):
        raise InputError(f"{table.source} has no training image in {quoted(name)}.")
    return ImageEncoder.fit(images, present, settings, diagnostics, options)
