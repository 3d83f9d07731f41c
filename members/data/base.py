"""What training sees of any data source."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
import torch

from members.seeds import derive_seed
from members.specs import TaskName

Inputs = torch.Tensor | tuple[torch.Tensor, ...] | dict[str, torch.Tensor]
"""One batch. A model is called as model(x), model(*x) or model(**x)."""

SPLITS: Final = ("train", "validation", "test")


@dataclass(frozen=True)
class DataInfo:
    """The shape of the problem. Every field is plain JSON."""

    task: TaskName
    input_shape: Any
    """One example's shape as a list of ints; a list or dict of those for tuple or dict inputs."""
    names: list[Any]
    """The user's own label per class, or the name of each regression target or label."""
    target_mean: list[float] = field(default_factory=list)
    target_scale: list[float] = field(default_factory=list)
    """Regression members predict (target - target_mean) / target_scale, fitted on train."""
    embedded: list[list[int]] = field(default_factory=list)
    """For each feature that is a category's integer code: its position, and the number of codes."""
    numbered: bool = False
    """Whether the training labels were places in `names`, as new ones may then be."""

    @property
    def outputs(self) -> int:
        return len(self.names)


class Split(ABC):
    """One part of the data, possibly empty.

    It pickles with its bulk in NumPy arrays, which may come back read-only: that
    lets every worker on a node share one copy.
    """

    targets: np.ndarray
    """[N] int64 class indices, [N, D] float64 in the targets' own units, or [N, L] int8 labels."""
    rows: np.ndarray
    """[N] int64 position of each example in its source."""
    weights: np.ndarray | None = None
    """[N] float64 sample weights, if data.weight gives them."""
    groups: np.ndarray | None = None
    """[N] the values of data.group, or from disk a number for each."""
    is_shuffled: bool = False
    """Whether the examples lie in random order, so that any stretch of them is a sample."""
    is_on_disk: bool = False
    """Whether they are mapped from a store, and may be too many for memory."""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def is_lazy(self) -> bool:
        """Whether inputs are read or decoded as they are asked for, which needs no device."""
        return False

    @abstractmethod
    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        """The preprocessed batch, on this split's device.

        With a seed the batch is augmented, as a pure function of indices and seed.
        Without one it is the same on every call. Global random state is left as it was.
        """

    def shard_inputs(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> Inputs:
        """The examples at some positions of an augmented batch."""
        return self.inputs(indices[positions], derive_seed(seed, int(positions[0])))

    @abstractmethod
    def to(self, device: torch.device, fraction: float = 1.0) -> "Split":
        """A split whose batches arrive on the device, and which is kept there if it fits.

        `fraction` is how much of the device is this process's.
        """


def to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies from pinned memory, which does not wait for the device."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
