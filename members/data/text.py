"""A table's column of free text, which a backbone's tokenizer later turns into inputs."""

from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import counted, listed, quoted
from members.data.base import Inputs
from members.data.encoder import EncodedSplit, Encoder, digest_each
from members.data.settings import TEXT_BACKBONE, DataSettings


class TextEncoder(Encoder):
    kind: Literal["text"] = "text"
    column: str
    named: bool
    reading: dict[str, Any]
    """The training file's separator and encoding."""

    @classmethod
    def fit(
        cls, table: Any, reserved: list[str], settings: DataSettings, diagnostics: Diagnostics
    ) -> Self:
        if not isinstance(table, Table):
            raise InputError("data.text applies only to a table, and this source is not.")
        (column,) = text_columns(table, reserved, settings)
        others = [name for name in table.columns if name not in (column, *reserved)]
        note_texts([column], others, diagnostics)
        reading = {"separator": table.separator, "encoding": table.encoding}
        return cls(column=column, named=table.named, reading=reading)

    @property
    def layout(self) -> list[str]:
        return [self.column]

    def input_shape(self) -> list[int]:
        return []

    def encode(
        self, inputs: Any, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> "TextSplit":
        if not isinstance(inputs, Table):
            raise InputError("The model was trained on text: give a table or a list of strings.")
        name = inputs.match(self.column)
        if name is None and len(inputs.columns) == 1 and not (self.named and inputs.named):
            if self.named and inputs.lines is not None:
                diagnostics.warn(
                    f"{inputs.source} has no header, so its first line counts as a text."
                )
            (name,) = inputs.columns
        if name is None:
            raise InputError(f"{inputs.source} lacks the column {quoted(self.column)}.")
        texts = inputs.text(name, missing=[""]).take(rows)
        if texts.null_count:
            diagnostics.warn(
                f"{inputs.source}: {counted(texts.null_count, 'text')} missing or empty.",
                np.flatnonzero(texts.is_null().to_numpy(zero_copy_only=False)),
                topic=(name, "missing"),
            )
        return TextSplit(texts.fill_null(""))


def text_columns(table: Table, reserved: list[str], settings: DataSettings) -> list[str]:
    """The columns that data.text names."""
    columns = [table.find(key, "data.text") for key in settings.text_keys()]
    for column in columns:
        if column in reserved:
            raise InputError(f"data.text: {quoted(column)} is the target, or otherwise no input.")
        if columns.count(column) > 1:
            raise InputError(f"data.text names {quoted(column)} twice.")
        if not table.is_text(column):
            raise InputError(
                f"data.text: {quoted(column)} holds {table.columns[column].type}, not text."
            )
    return columns


def note_texts(columns: list[str], unused: list[str], diagnostics: Diagnostics) -> None:
    diagnostics.note(f"Text: {listed(columns)}.{unused_note(unused)}")


def unused_note(columns: list[str]) -> str:
    """What follows the note that names a table's texts or images."""
    return f" Not used without data.use_columns=true: {listed(columns, 20)}." if columns else ""


def is_prose(table: Table, name: str) -> bool:
    """Whether the column holds text that is more than codes."""
    cells = table.columns[name][:100].to_pylist() if table.is_text(name) else []
    return any(cell and (" " in cell.strip() or not cell.isascii()) for cell in cells)


class TextSplit(EncodedSplit):
    def __init__(self, texts: pa.Array) -> None:
        super().__init__(len(texts))
        self.texts = texts

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        raise InputError(f"With data.text, every member needs a backbone, as in {TEXT_BACKBONE}.")

    def digests(self) -> np.ndarray:
        return digest_each(text.encode() for text in self.texts.to_pylist())
