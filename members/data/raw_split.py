"""One file's or object's examples, as read and before any split or scaling."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from analysis.io.table import Table
from members.data.tabular.column import ScaledColumn


@dataclass
class RawSplit:
    inputs: Any
    """A Table, an array, Images or a torch Dataset."""
    targets: Table
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    times: np.ndarray | None = None
    time_column: ScaledColumn | None = None
    """What read the `times`."""
    roles: dict[str, str] = field(default_factory=dict)
    """The columns that data.group, data.weight and data.time name, by key."""
    reserved: list[str] = field(default_factory=list)
    """Those and the targets, where they are among the inputs."""
    classes: list[Any] | None = None
    """The name of each class number, where the source has them."""

    def integer_labels(self) -> bool:
        """Whether the targets follow torch's convention for class numbers."""
        (column,) = self.targets.columns.values()
        return not isinstance(self.inputs, Table) and bool(pa.types.is_integer(column.type))
