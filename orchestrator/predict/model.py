"""A run's members on a device, and their outputs batch by batch."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from analysis.explanation.summary import DataSummary
from analysis.io.errors import InputError
from analysis.io.run_folder import MODEL_DIR
from analysis.io.source import CHUNK_ROWS
from analysis.io.table import Table
from members.backbones.preprocessing import BackbonePreprocessor
from members.data.base import Split
from members.data.input_columns import InputColumns, input_columns
from members.data.input_range import InputRange
from members.ensemble import TrainedEnsemble
from members.inference import Forward
from members.models.building import move

Models = Iterable[Callable[..., Any]]

_VALUES_PER_BATCH = 1 << 20
_VALUES_PER_CHUNK, _LEAST_CHUNK_ROWS = 1 << 23, 256
# A backbone takes far longer for each example than the size of its output suggests.
_BACKBONE_CHUNK_ROWS = 1024
# Each holds a copy of some members' weights.
_MOST_FORWARDS = 4


class LoadedModel:
    """All that a run's `model` folder holds, ready to run."""

    def __init__(
        self, folder: Path, models: Models = (), device: str = "cpu", trust_code: bool = True
    ) -> None:
        self.folder, self.device = folder.resolve(), _usable_device(device)
        self.model_folder = self.folder / MODEL_DIR
        self.trained = TrainedEnsemble.load(folder / MODEL_DIR, models, trust_code)
        self.task, self.names = self.trained.task.info.task, self.trained.task.info.names
        self.has_classes = self.trained.task.has_classes
        self.labels = pd.Index(self.names)
        modules = [move(module, self.device) for module in self.trained.modules]
        self.members = dict(zip(self.trained.names, modules, strict=True))
        self._forwards: dict[tuple[int, ...], Forward] = {}

    @cached_property
    def chunk_rows(self) -> int:
        """How many rows are read, encoded and written at a time."""
        width = _size(self.trained.task.info.input_shape) + 2 * len(self.names)
        has_backbone = isinstance(self.trained.preprocessor, BackbonePreprocessor)
        most = _BACKBONE_CHUNK_ROWS if has_backbone else CHUNK_ROWS
        return min(max(_VALUES_PER_CHUNK // width, _LEAST_CHUNK_ROWS), most)

    @cached_property
    def input_columns(self) -> InputColumns | None:
        return input_columns(self.trained.preprocessor)

    @cached_property
    def data_summary(self) -> DataSummary:
        return DataSummary.load(self.model_folder)

    def files(self) -> Iterator[tuple[str, bytes]]:
        """The model's files by their path in the run's folder, with their content."""
        for file in sorted(self.model_folder.rglob("*")):
            if file.is_file() and file.parent.name != "__pycache__":
                yield file.relative_to(self.folder).as_posix(), file.read_bytes()

    def batches(
        self,
        split: Split,
        examples: np.ndarray | None = None,
        used: Iterable[int] | None = None,
        first_row: int = 0,
        table: Table | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields some `examples` at a time, and the `used` members' outputs; by default all.

        `first_row` is the split's place in a longer input, for errors. `table` is what it was
        encoded from, which a user's own trees take.
        """
        used = tuple(range(len(self.members)) if used is None else used)
        forward = self._forward(used)
        width = max(_size(self.trained.task.info.input_shape), len(used) * len(self.names))
        size = min(max(_VALUES_PER_BATCH // width, 16), 4096)
        split = split.to(self.device)
        examples = np.arange(len(split)) if examples is None else examples
        for start in range(0, len(examples), size):
            rows = examples[start : start + size]
            own = table.take(rows) if table is not None and self.trained.needs_table else None
            outputs = forward(split.inputs(rows), own)
            broken = np.isnan(outputs) if self.trained.task.can_rule_out else ~np.isfinite(outputs)
            if broken.any():
                row = first_row + rows[broken.any(axis=(0, 2))][0]
                raise InputError(
                    f"The model's output for example {row + 1} is not a number. Look for inputs "
                    "that are missing or far out of range."
                )
            yield rows, outputs

    def input_distances(self, split: Split) -> np.ndarray:
        return self._input_range.distances(split)

    def _forward(self, used: tuple[int, ...]) -> Forward:
        forward = self._forwards.get(used)
        if forward is None:
            if len(self._forwards) >= _MOST_FORWARDS:
                self._forwards.clear()
            modules = [self.trained.modules[index] for index in used]
            forward = self._forwards[used] = Forward(modules, self.trained.task)
        return forward

    @cached_property
    def _input_range(self) -> InputRange:
        return InputRange.load(self.model_folder)


def _usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise InputError(f"Cannot use the device {name!r}: {cause}.") from None


def _size(shape: Any) -> int:
    """The numbers in one example, whose shape may be a list or dict of shapes."""
    parts = list(shape.values()) if isinstance(shape, dict) else shape
    return math.prod(parts) if all(type(n) is int for n in parts) else sum(map(_size, parts))
