"""A frozen backbone's features of whole splits: computed once, cached and standardised."""

import atexit
import hashlib
import json
import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from analysis.io.array_cache import read_cached, write_cached
from analysis.io.errors import InputError
from analysis.io.progress import progress
from members.backbones.backbone import Backbone, on_device
from members.backbones.joining import contents_of, present_rows
from members.backbones.preprocessing import BackboneInput
from members.backbones.splits import FeatureSplit, compute_features, same_examples
from members.data.arrays import ArraySplit
from members.data.base import Split
from members.data.datasets import DatasetSplit
from members.data.disk.pieces import Mapper, map_here
from members.data.encoder import EncodedSplit, Encoder
from members.data.images.encoder import ImageSplit
from members.data.images.sources import ImageFiles
from members.data.settings import DataSettings
from members.data.store import MappedArray, StoreWriter, cached_store, memory_for
from members.data.store_folders import remove_unless_locked
from members.data.stored_split import ScaledFeatures, StoredSplit
from members.randomness import CPU

# Raise it whenever the same inputs would give other features.
_CACHE_FORMAT = 2
_BLOCK_ROWS = 1_024
_SAMPLE_VALUES = 2**24
"""Features on disk are scaled by a sample of so many."""


@dataclass
class _BlockFeatures:
    """Computes on the device of whichever process calls it."""

    backbone: Backbone
    inputs: Split
    name: str
    may_use_gpu: bool

    @cached_property
    def _on_device(self) -> Split:
        return self.inputs.to(_device(self.may_use_gpu))

    def __call__(
        self, rows: range, done: Callable[[int], None] = lambda _: None
    ) -> tuple[range, np.ndarray]:
        device, numbers = _device(self.may_use_gpu), np.arange(rows.start, rows.stop)
        found = compute_features(self.backbone, self._on_device, numbers, device, done=done)
        if not found.isfinite().all():
            raise InputError(
                f"The backbone gives features that are not numbers on {self.name} examples."
            )
        return rows, found.cpu().numpy()


@dataclass
class FeatureCache:
    backbone: Backbone
    wanted: BackboneInput
    encoder: Encoder | None
    """Of what the backbone reads. None for texts, which it gets as they are."""
    settings: DataSettings
    may_use_gpu: bool
    tell: Callable[[str], None]
    mapper: Mapper

    def feature_splits(
        self, inputs: dict[str, list[Split]], sources: dict[str, Split]
    ) -> dict[str, list[Split]]:
        """The standardised features of the `contents_of` each source, given as `inputs`.

        Fits the scaling that `wanted` lacks on train.
        """
        contents = {name: contents_of(source) for name, source in sources.items()}
        count = sum(len(each) for own in inputs.values() for each in own)
        on_disk = 4 * count * self.wanted.width > memory_for(self.settings)
        compute = self._stored_features if on_disk else self._features
        features = {
            name: [compute(name, *pair) for pair in zip(own, contents[name], strict=True)]
            for name, own in inputs.items()
        }
        if _device(self.may_use_gpu) != CPU:  # The device may be a worker's next.
            on_device(self.backbone.network(), CPU)
            torch.cuda.empty_cache()
        if self.wanted.mean is None:
            self._fit_scaling(features["train"], sources["train"])
        splits: dict[str, list[Split]] = {name: [] for name in sources}
        for name in sources:
            for k, content in enumerate(contents[name]):
                mean, scale = self.wanted.scaling(k)
                split = _scaled(features[name][k], mean, scale, content)
                if name != "test" and _augments(content):
                    live = FeatureSplit(inputs[name][k], self.backbone, mean, scale)
                    live.unaugmented, split = split, live
                splits[name].append(split)
        return splits

    def _fit_scaling(self, features: list[np.ndarray], train: Split) -> None:
        self.wanted.mean, self.wanted.scale = [], []
        for k, own in enumerate(features):
            present = present_rows(train, k)
            if isinstance(own, MappedArray):
                every = math.ceil(own.size / _SAMPLE_VALUES)
                own, present = np.asarray(own)[::every], present[::every]
            if present.any() and not present.all():
                own = own[present]
            mean, spread = own.mean(0, np.float64), own.std(0, np.float64)
            # A unit that hardly ever fires must not be blown up.
            scale = np.maximum(spread, 0.1 * spread.mean()) if spread.any() else spread + 1
            self.wanted.mean += mean.astype(np.float32).tolist()
            self.wanted.scale += scale.astype(np.float32).tolist()

    def _features(self, name: str, inputs: Split, source: Split) -> np.ndarray:
        """[N, D], from the cache if it has these very examples."""
        if not len(inputs):
            return np.zeros((0, self.wanted.width), np.float32)
        file = self._file(source)
        cached = read_cached(file) if file else None
        if cached is not None:
            return np.array(cached)
        compute = _BlockFeatures(self.backbone, inputs, name, self.may_use_gpu)
        with self._announce(name, inputs) as advance:
            _, features = compute(range(len(inputs)), advance)
        if file:
            write_cached(file, features)
        return features

    def _stored_features(self, name: str, inputs: Split, source: Split) -> np.ndarray:
        """The same, mapped from a store."""

        def fill(writer: StoreWriter) -> dict[str, Any]:
            writer.require(4 * len(inputs) * self.wanted.width)
            stored = writer.create("features", (len(inputs), self.wanted.width), np.float32)
            compute = _BlockFeatures(self.backbone, inputs, name, self.may_use_gpu)
            # Other nodes have neither the user's code nor this machine's image files.
            mapper = self.mapper if file and not _opens_files(source) else map_here
            with self._announce(name, inputs) as advance:
                blocks = [partial(_blocks, len(inputs))]
                for rows, features in mapper(compute, blocks, are_local=False, is_network=True):
                    stored[rows.start : rows.stop] = features
                    advance(len(rows))
            return {}

        if not len(inputs):
            return self._features(name, inputs, source)
        file, about = self._file(source), f"{self.backbone.architecture.name} on {name} examples"
        identity = ["features", file.stem if file else uuid.uuid4().hex]
        store, _ = cached_store(self.settings.cache_folder(), identity, about, fill)
        if file is None:  # No later run could tell that they are its own.
            atexit.register(remove_unless_locked, store.folder)
        return store["features"]

    def _announce(self, name: str, inputs: Split) -> AbstractContextManager[Callable[[int], None]]:
        self.tell(f"Running {self.backbone.architecture.name} on {len(inputs):,} {name} examples.")
        return progress("Computing features", len(inputs), "examples")

    def _file(self, source: Split) -> Path | None:
        """None where something that cannot be hashed, such as the user's code, shapes features."""
        if self.backbone.architecture.library == "factory" or not isinstance(source, EncodedSplit):
            return None
        if isinstance(source, DatasetSplit) or (digests := source.digests()) is None:
            return None
        about = [
            _CACHE_FORMAT,
            self.backbone.key,
            self.wanted.image_size,
            self.encoder and self.encoder.model_dump(mode="json"),
        ]
        key = hashlib.sha256(json.dumps(about).encode() + digests.tobytes()).hexdigest()
        return self.settings.cache_folder() / "features" / f"{key[:32]}.npy"


def _device(may_use_gpu: bool) -> torch.device:
    if may_use_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return CPU


def _blocks(count: int) -> Iterator[range]:
    for start in range(0, count, _BLOCK_ROWS):
        yield range(start, min(start + _BLOCK_ROWS, count))


def _opens_files(split: Split) -> bool:
    undecoded = split.undecoded if isinstance(split, ImageSplit) else None
    return undecoded is not None and isinstance(undecoded[0], ImageFiles)


def _scaled(features: np.ndarray, mean: list[float], scale: list[float], source: Split) -> Split:
    if not isinstance(features, MappedArray):
        scaled = (features - np.array(mean, np.float32)) / np.array(scale, np.float32)
        return same_examples(ArraySplit(scaled), source)
    split = same_examples(StoredSplit(ScaledFeatures(features, mean, scale)), source)
    split.is_on_disk = True
    return split


def _augments(split: Split) -> bool:
    if isinstance(split, ImageSplit):
        return bool(split.padding or split.flip)
    return isinstance(split, DatasetSplit) and split.random
