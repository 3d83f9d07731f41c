"""Turns one column of any library into an Arrow array of a few simple types."""

import contextlib
import datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.dates import is_date_type


def as_arrow(values: Any) -> pa.Array:
    if hasattr(values, "to_arrow"):  # Polars.
        values = values.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _converted(values)
    if values.type == pa.string() and values.nbytes >= 2**31:
        values = values.cast(pa.large_string())
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values


def _converted(cells: Any) -> pa.Array:
    """Cells of several types become text, so that none is changed to fit the others."""
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
        values = pa.array(cells, from_pandas=True)
        are_objects = getattr(cells, "dtype", object) == object  # noqa: E721
        if not are_objects or not is_date_type(values.type):
            return values
        moments = (cell for cell in cells if isinstance(cell, datetime.date) and cell == cell)
        zones = {(isinstance(m, datetime.datetime), getattr(m, "tzinfo", None)) for m in moments}
        if len(zones) <= 1:
            return values
    import pandas as pd

    return pa.array([None if pd.isna(cell) is True else str(cell) for cell in cells], pa.string())


def simplified(values: pa.Array) -> pa.Array:
    """Brings Arrow's many types down to text, numbers, booleans, dates, times and opaque ones."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return simplified(values.dictionary).take(values.indices)
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name not in ("pandas.interval", "arrow.uuid"):
            return simplified(values.storage)
        return pa.array([cell and str(cell) for cell in values.to_pylist()], pa.string())
    if kind in (pa.string_view(), pa.null()):
        return values.cast(pa.large_string())
    if pa.types.is_float16(kind):
        return values.cast(pa.float64())
    if pa.types.is_duration(kind):
        return pc.divide(values.cast(pa.duration("us"), safe=False).cast(pa.int64()), 1e6)
    if "binary" in str(kind) and not pa.types.is_nested(kind):
        with contextlib.suppress(pa.ArrowInvalid):  # HDF5 and older Parquet keep text as bytes.
            return values.cast(pa.large_binary()).cast(pa.large_string())
    return values
