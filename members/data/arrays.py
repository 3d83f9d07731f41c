"""Numeric arrays of any shape, and the split that also serves encoded tables."""

import math
from typing import Any, Literal, Self

import numpy as np
import torch

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.memory import require_memory
from members.data.encoder import EncodedSplit, Encoder, digest_each, hash_rows
from members.data.settings import DataSettings


class ArraySplit(EncodedSplit):
    values: np.ndarray | None = None
    """For a table, the [N, columns] that its schema decoded."""

    def __init__(self, features: np.ndarray) -> None:
        super().__init__(len(features))
        self.features = np.ascontiguousarray(features)
        self._on_cpu = True

    def to(self, device: torch.device, fraction: float = 1.0) -> Self:
        moved = super().to(device, fraction)
        moved._on_cpu = moved.device.type == "cpu"
        return moved

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> torch.Tensor:
        if self._on_cpu:
            return torch.from_numpy(self.features.take(indices, axis=0))
        if self._resident is None:
            return self._send(self.features.take(indices, axis=0))
        return self._resident.index_select(0, self._send(np.array(indices, dtype=np.int64)))

    def digests(self) -> np.ndarray:
        return digest_each(self.features)

    def identities(self) -> np.ndarray:
        return hash_rows(self.features)

    def _bulk(self) -> np.ndarray:
        return self.features


class ArrayEncoder(Encoder):
    """Standardises [N, F] per feature, [N, C, H, W] per channel, and other shapes as a whole."""

    kind: Literal["array"] = "array"
    shape: list[int]
    dtype: str = "float64"
    """Of the training array, for the signature of a served model."""
    mean: list[float]
    scale: list[float]
    integers: bool = False
    """Unscaled whole numbers stay whole, as an embedding needs them."""

    @classmethod
    def fit(cls, array: np.ndarray, rows: np.ndarray, settings: DataSettings) -> Self:
        shape, dtype = list(array.shape[1:]), array.dtype.name
        if settings.scaling == "none":
            integers = array.dtype.kind in "iu"
            return cls(shape=shape, dtype=dtype, mean=[0], scale=[1], integers=integers)
        require_memory(len(rows) * math.prod(shape) * 8, "Scaling the array")
        train = np.ma.masked_invalid(array[rows].astype(np.float64), copy=False)
        values = train if train.mask.any() else train.data
        axes = {2: (0,), 4: (0, 2, 3)}.get(array.ndim)
        mean, spread = (np.ma.filled(f(axis=axes), 0).ravel() for f in (values.mean, values.std))
        scale = np.where(spread > 1e-12 * np.abs(mean), spread, 1)
        return cls(shape=shape, dtype=dtype, mean=mean.tolist(), scale=scale.tolist())

    def input_shape(self) -> Any:
        return self.shape

    def encode(
        self, inputs: np.ndarray, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> ArraySplit:
        if not isinstance(inputs, np.ndarray) or list(inputs.shape[1:]) != self.shape:
            given = list(inputs.shape[1:]) if isinstance(inputs, np.ndarray) else "something else"
            raise InputError(f"Each example must be an array of shape {self.shape}, not {given}.")
        require_memory(len(rows) * math.prod(self.shape) * 8, "The array")
        if self.integers:
            if inputs.dtype.kind == "f" and np.any(inputs[rows] % 1 != 0):
                raise InputError("The model was trained on whole numbers, and these are not.")
            return ArraySplit(inputs[rows].astype(np.int64))
        along_second_axis = (-1, *[1] * (len(self.shape) - 1))
        values = inputs[rows].astype(np.float64)
        values -= np.reshape(self.mean, along_second_axis)
        values /= np.reshape(self.scale, along_second_axis)
        if (missing := np.isnan(values)).any():
            message = f"NaN inputs were replaced by {'the mean' if any(self.mean) else 0}."
            diagnostics.warn(message, np.flatnonzero(missing.reshape(len(rows), -1).any(axis=1)))
            values[missing] = 0
        with np.errstate(over="ignore"):
            features = values.astype(np.float32)
        if len(infinite := np.argwhere(np.isinf(features))):
            raise InputError(f"Example {rows[infinite[0, 0]]} holds an infinite or huge value.")
        return ArraySplit(features)


def as_array(value: Any, what: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if hasattr(value, "toarray"):
        require_memory(math.prod(value.shape) * 8, f"Making {what} dense")
        value = value.toarray()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(f"The examples in {what} differ in shape.") from None
    if array.ndim == 0 or array.dtype.kind == "c":
        raise InputError(
            f"Expected an array of real numbers as {what}, not {type(value).__name__}."
        )
    if array.size == 0:
        raise InputError(f"There is nothing in {what}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
