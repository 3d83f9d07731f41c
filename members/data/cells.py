"""Brings the many column types of Arrow, pandas and NumPy down to a few."""

import contextlib
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def as_column(values: Any) -> pa.Array:
    """One Arrow array of a plain type, from an array, a Series or a list."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            values = pa.array([None if cell is None else str(cell) for cell in values])
    if isinstance(values, pa.ChunkedArray):
        # Text first, as one plain string array holds at most 2 GB.
        values = values.cast(pa.large_string()) if values.type == pa.string() else values
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        return as_column(values.dictionary).take(values.indices)
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name not in ("pandas.interval", "arrow.uuid"):
            return as_column(values.storage)
        return as_column([None if cell is None else str(cell) for cell in values.to_pylist()])
    if kind in (pa.string(), pa.string_view(), pa.null()):
        return values.cast(pa.large_string())
    if pa.types.is_decimal(kind) or pa.types.is_float16(kind):
        return values.cast(pa.float64())
    if pa.types.is_duration(kind):
        return pc.divide(values.cast(pa.duration("us"), safe=False).cast(pa.int64()), 1e6)
    if _is_bytes(kind):
        with contextlib.suppress(pa.ArrowInvalid):  # HDF5 and older Parquet keep text as bytes.
            return values.cast(pa.large_binary()).cast(pa.large_string())
    return values


def is_opaque(column: pa.Array) -> bool:
    """Whether its cells are neither numbers nor text."""
    return bool(pa.types.is_nested(column.type)) or _is_bytes(column.type)


def _is_bytes(kind: pa.DataType) -> bool:
    plain = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return plain or bool(pa.types.is_fixed_size_binary(kind))
