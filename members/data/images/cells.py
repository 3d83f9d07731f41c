"""Images in the cells of a table, where some may be missing: paths, bytes or base64."""

import base64
import binascii
import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import quoted
from members.data.images.paths import base_folder
from members.data.images.sources import SUFFIXES, EncodedImages, ImageShape, read_file


class CellImages(EncodedImages):
    """A missing image decodes as zeros.

    Attributes:
        present: [N] whether each row has an image.
    """

    def __init__(self, table: Table, column: str, rows: np.ndarray) -> None:
        table = table.take(rows)
        self._positions = table.positions()
        self._place = f"column {quoted(column)} of {table.source}"
        self._cells = _cells(table, column)
        self.present = np.array([bool(cell) for cell in self._cells], bool)

    def __len__(self) -> int:
        return len(self._cells)

    def name(self, row: int) -> str:
        cell = self._cells[row]
        if isinstance(cell, str):
            return cell
        return f"the image in row {self._positions[row] + 1}, {self._place}"

    def read(self, row: int) -> bytes:
        cell = self._cells[row]
        return read_file(cell) if isinstance(cell, str) else cell

    def _converted(self, row: int, shape: ImageShape, dtype: str | None) -> np.ndarray:
        if self.present[row]:
            return super()._converted(row, shape, dtype)
        return np.zeros((*shape[1:], shape[0]), np.uint8)


def refuse_paths(table: Table, column: str) -> None:
    """For a server, whose files are not its clients' to read."""
    name = table.match(column)
    if name is None or not table.is_text(name):
        return
    for row, text in enumerate(table.text(name).to_pylist()):
        if _is_path(text):
            raise InputError(
                f"{table.cell(name, row)}, but a served model opens no files. Send the image's "
                "bytes, in base64 for JSON."
            )


def _cells(table: Table, column: str) -> list[str | bytes]:
    """For each row the file's absolute path or its content, which is empty where missing."""
    values = table.columns[column]
    if pa.types.is_struct(values.type) and values.type.get_field_index("bytes") >= 0:
        values = values.flatten()[values.type.get_field_index("bytes")]
    if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type):
        return [cell or b"" for cell in values.to_pylist()]
    texts = table.text(column).to_pylist()
    folder = base_folder(table, next(filter(_is_path, texts), None))
    cells: list[str | bytes] = []
    for row, text in enumerate(texts):
        if text is None:
            cells.append(b"")
        elif _is_path(text):
            file = folder / Path(text).expanduser()
            if not file.is_file():
                raise InputError(f"{table.cell(column, row)}, but {file} does not exist.")
            cells.append(os.path.abspath(file))
        else:
            try:
                cells.append(base64.b64decode(text.rpartition("base64,")[2], validate=True))
            except (binascii.Error, ValueError):
                raise InputError(
                    f"{table.cell(column, row)}, which is neither an image's path nor its base64."
                ) from None
    return cells


def _is_path(text: str | None) -> bool:
    return text is not None and os.path.splitext(text)[1].lower() in SUFFIXES
