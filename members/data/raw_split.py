"""One file's or object's examples, as read and before any split or scaling."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from analysis.io.table import Table


@dataclass
class RawSplit:
    inputs: Any
    """A Table, an array, Images or a torch Dataset."""
    targets: Table
    groups: np.ndarray | None = None
    reserved: list[str] = field(default_factory=list)
    """The target and group columns, where they are among the inputs."""
    classes: list[Any] | None = None
    """The name of each class number, where the source has them."""

    def integer_labels(self) -> bool:
        """Whether the targets follow torch's convention for class numbers."""
        (column,) = self.targets.columns.values()
        return not isinstance(self.inputs, Table) and bool(pa.types.is_integer(column.type))
