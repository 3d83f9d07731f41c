"""What the encoders of tables, arrays, images and Datasets share."""

import copy
import hashlib
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from analysis.io.diagnostics import Diagnostics
from members.data.base import Split, to_device
from members.data.settings import DataSettings


class Stored(BaseModel):
    """Travels with the model as JSON."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class FitOptions(NamedTuple):
    """What fitting an encoder needs beyond the config's `data:` section; see load_data."""

    embed: bool
    batch_size: int
    legacy: bool
    backbone_size: tuple[int, int] | None = None
    released: bool = False


class EncodedSplit(Split):
    """Starts with placeholder targets, which is all that inputs to predict on ever have."""

    def __init__(self, count: int) -> None:
        self.targets = np.zeros(count, dtype=np.int64)
        self.rows = np.arange(count, dtype=np.int64)
        self.device = torch.device("cpu")
        self._resident: torch.Tensor | None = None

    def to(self, device: torch.device, fraction: float = 1.0) -> Self:
        moved = copy.copy(self)
        moved.device, moved._resident = torch.device(device), None
        bulk = self._bulk()
        # Most of the device's memory is left to the models.
        if (
            bulk is not None
            and moved.device.type == "cuda"
            and bulk.nbytes < fraction * torch.cuda.mem_get_info(moved.device)[0] / 4
        ):
            moved._resident = torch.tensor(bulk, device=moved.device)
        return moved

    @abstractmethod
    def digests(self) -> np.ndarray | None:
        """[N] uint64, equal for equal inputs. None where reading them all would be too slow."""

    def _bulk(self) -> np.ndarray | None:
        return None

    def _send(self, batch: np.ndarray | torch.Tensor) -> torch.Tensor:
        return to_device(batch, self.device)


class Encoder(Stored):
    """Fitted on the training examples, and then applied to every split and to new inputs."""

    @abstractmethod
    def input_shape(self) -> Any:
        """As in DataInfo."""

    @abstractmethod
    def encode(
        self, inputs: Any, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> EncodedSplit: ...


def digest_each(items: Iterable[Any]) -> np.ndarray:
    """[N] uint64 hashes of contiguous arrays or bytes."""
    hashes = b"".join(hashlib.sha256(item).digest()[:8] for item in items)
    return np.frombuffer(hashes, dtype="<u8")
