"""What loading asks of a task's targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import counted
from analysis.provenance import Provenance
from members.data.base import DataInfo, Split
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.specs import TaskName

MAX_CLASSES = 25_000
MANY_VALUES = 30

ChunkReader = Callable[[RawSplit], np.ndarray]
"""Gives the targets of one chunk of a table."""


@dataclass
class Targets:
    type: "TargetType"
    names: list[Any]
    values: dict[str, np.ndarray]
    """Per raw split, as in Split.targets. The type tells which of them are missing."""
    numbered: bool = False
    """As in DataInfo."""

    def known(self, raw: str) -> np.ndarray:
        return self.type.known(self.values[raw])

    def strata(self, raw: str) -> np.ndarray:
        return self.type.strata(self.values[raw])


class TargetType(ABC):
    """How one task's targets are read, split and described. `members.task` has its losses."""

    task: ClassVar[TaskName]

    @abstractmethod
    def read(
        self, raw_splits: dict[str, RawSplit], settings: DataSettings, diagnostics: Diagnostics
    ) -> Targets:
        """Finds the names, and every row's target."""

    @abstractmethod
    def match(
        self, raw: RawSplit, info: DataInfo, settings: DataSettings, diagnostics: Diagnostics
    ) -> tuple[np.ndarray, np.ndarray]:
        """New rows' targets for a trained model, and [N] whether each has a label that it lacks."""

    @abstractmethod
    def known(self, values: np.ndarray) -> np.ndarray:
        """[N] whether each row has a target."""

    @abstractmethod
    def chunk_reader(
        self,
        samples: dict[str, RawSplit],
        origin: str,
        targets: Targets,
        settings: DataSettings,
        diagnostics: Diagnostics,
    ) -> ChunkReader:
        """Reads the whole of the split `origin` as `targets` were read from the `samples`."""

    def names_in(self, table: Table, settings: DataSettings) -> tuple[np.ndarray, pa.Array] | None:
        """The rows and values in these targets that may become names, so that a sample has each."""
        return None

    def strata(self, values: np.ndarray) -> np.ndarray:
        """[N] what each split gets in equal proportions."""
        return np.zeros(len(values), np.int64)

    def describe(self, info: DataInfo, targets: Targets, train: np.ndarray) -> DataInfo:
        """Adds what is fitted on the training targets."""
        return info

    def explain_missing(self, raw: RawSplit, rows: np.ndarray) -> str:
        """Sentences on why these rows count as having no target."""
        return ""

    def training_warning(self, train: np.ndarray, info: DataInfo) -> str | None:
        return None

    def test_provenance(
        self, provenance: Provenance, splits: Mapping[str, Split], info: DataInfo
    ) -> Provenance:
        """Records the names that only the test split gave the model."""
        return provenance


def require_columns(table: Table, wanted: int) -> None:
    if len(table.columns) != wanted:
        raise InputError(
            f"{table.source} has {counted(len(table.columns), 'target')}, and the model {wanted}."
        )
