"""What the encoders of tables, arrays, images and Datasets share."""

import copy
import hashlib
import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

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

    @property
    def format(self) -> int | None:
        """The earlier preprocessing format whose rules apply, if any."""
        if self.legacy:
            return 1
        return 2 if self.released else None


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

    def identities(self) -> np.ndarray | None:
        """Like `digests`, but of the decoded inputs: the same for a file and for an array."""
        return self.digests()

    def _bulk(self) -> np.ndarray | None:
        return None

    def _send(self, batch: np.ndarray | torch.Tensor) -> torch.Tensor:
        return to_device(batch, self.device)


class Encoder(Stored):
    """Fitted on the training examples, and then applied to every split and to new inputs."""

    identity: Literal["stored", "decoded"] = "stored"
    """What the hashes in its run's seen_inputs.npy are of."""

    def identities(self, split: EncodedSplit) -> np.ndarray | None:
        """[N] hashes of a split that it encoded, comparable with those that its run stored."""
        return split.identities() if self.identity == "decoded" else split.digests()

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


def hash_rows(features: Any) -> np.ndarray:
    """[N] uint64 multilinear hashes of the rows of an array of 32- or 64-bit numbers."""
    words = math.prod(features.shape[1:]) * features.dtype.itemsize // 4
    # They are stored, so the factors must not depend on NumPy's generators.
    factors = np.frombuffer(hashlib.shake_128(b"ensemblage").digest(8 * words), "<u8")
    hashes, step = np.empty(len(features), np.uint64), max(1, 2**16 // max(words, 1))
    for start in range(0, len(features), step):
        block = features[start : start + step] + 0  # Turns -0.0 into 0.0.
        bits = block.reshape(len(block), -1).view(np.uint32)
        # Round floats end in many zero bits, which would waste as many bits of the hash.
        hashes[start : start + step] = (bits ^ (bits >> 16)).astype(np.uint64) @ factors
    return hashes
