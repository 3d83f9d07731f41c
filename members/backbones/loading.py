"""Turns loaded data into what members on backbones train on, computing features once."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from analysis.io.array_cache import read_cached, write_cached
from analysis.io.errors import InputError
from members.backbones.backbone import Backbone, on_device
from members.backbones.preprocessing import (
    PLAIN,
    BackboneInput,
    BackbonePreprocessor,
    joined,
    truncation_warnings,
)
from members.backbones.splits import FeatureSplit, TokenSplit, compute_features, same_examples
from members.data.arrays import ArraySplit
from members.data.base import Split
from members.data.datasets import DatasetSplit
from members.data.encoder import EncodedSplit
from members.data.images.encoder import ImageEncoder, ImageSplit
from members.data.loading import Data
from members.data.settings import DataSettings
from members.data.tabular.encoder import TableEncoder
from members.data.text import TextEncoder
from members.randomness import CPU

# Raise it whenever the same inputs would give other features.
_CACHE_FORMAT = 1
_PROBE_EXAMPLES = 2


@dataclass(frozen=True)
class BackboneUse:
    backbone: Backbone
    frozen: bool
    """Whether members train only a head on it."""


def with_backbones(
    data: Data,
    uses: Sequence[BackboneUse | None],
    settings: DataSettings,
    device: torch.device = CPU,
    tell: Callable[[str], None] = lambda _: None,
    fitted: Mapping[str, Any] | None = None,
) -> Data:
    """The same examples as inputs for each kind of member; None stands for one without a backbone.

    Features are computed on `device`, and `tell` announces each wait for them. `fitted` is
    an earlier model's `inputs`, whose scaling of the features then stands.
    """
    backbones = {use.backbone.key: use.backbone for use in uses if use}
    plain = data.preprocessor
    preprocessor = BackbonePreprocessor(plain.encoder, plain.legacy, plain.released, backbones)
    sources = data.splits | ({} if data.unlabelled is None else {"unlabelled": data.unlabelled})
    parts: dict[str, dict[str, Split]] = {}
    notes, warnings = list(data.notes), list(data.warnings)
    for use in uses:
        name = (
            PLAIN if use is None else f"{'features' if use.frozen else 'inputs'}_{use.backbone.key}"
        )
        preprocessor.names.append(name)
        if name in parts:
            continue
        if use is None:
            preprocessor.inputs[name], parts[name] = None, sources
            continue
        backbone = backbones[use.backbone.key]
        wanted = preprocessor.inputs[name] = _describe(backbone, data, settings)
        if fitted is not None:
            if name not in fitted:
                raise InputError(
                    f"The earlier run (--from) did not use this {backbone.architecture.name} in "
                    "this way. Leave backbone, backbone_args and finetune as they were."
                )
            wanted.mean, wanted.scale = fitted[name]["mean"], fitted[name]["scale"]
        if size := wanted.image_size:
            notes.append(f"{backbone.architecture.name} sees the images at {size[0]} by {size[1]}.")
        parts[name] = {n: preprocessor.backbone_inputs(wanted, s) for n, s in sources.items()}
        warnings += backbone.warnings + truncation_warnings(parts[name].values())
        train = parts[name]["train"]
        wanted.width = backbone.check(train.inputs(np.arange(min(len(train), _PROBE_EXAMPLES))))
        if isinstance(train, TokenSplit):
            wanted.shape = [train.max_tokens]
        if use.frozen:
            cache = _FeatureCache(
                backbone, wanted, preprocessor, settings.cache_folder(), device, tell
            )
            parts[name] = cache.feature_splits(parts[name], sources)
    if len(parts) > 1 and getattr(preprocessor.encoder, "structure", "tensor") != "tensor":
        raise InputError("Members with different backbones need examples of one tensor each.")
    splits = {name: joined({n: part[name] for n, part in parts.items()}) for name in sources}
    return replace(
        data,
        unlabelled=splits.pop("unlabelled", None),
        splits=splits,
        info=replace(data.info, input_shape=preprocessor.input_shape()),
        preprocessor=preprocessor,
        fingerprint=fingerprint_with(data, uses),
        notes=list(dict.fromkeys(notes)),
        warnings=list(dict.fromkeys(warnings)),
    )


def fingerprint_with(data: Data, uses: Sequence[BackboneUse | None]) -> str:
    """That of the data after `with_backbones`, known before any features are computed."""
    parts = [data.fingerprint, *dict.fromkeys(use.backbone.key for use in uses if use)]
    encoder = data.preprocessor.encoder
    if isinstance(encoder, ImageEncoder) and encoder.fractions:
        parts.append("fractions")
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _describe(backbone: Backbone, data: Data, settings: DataSettings) -> BackboneInput:
    """Refuses data of another kind than the backbone's."""
    encoder, architecture = data.preprocessor.encoder, backbone.architecture
    if isinstance(encoder, TextEncoder) and not architecture.takes_text:
        raise InputError(
            f"data.text is set, but the backbone {architecture.name} has no tokenizer."
        )
    if architecture.takes_text and not isinstance(encoder, TextEncoder):
        raise InputError(
            f"The backbone {architecture.name} takes text. Set data.text to its column."
        )
    if isinstance(encoder, TableEncoder):
        raise InputError("On a table, a backbone needs a column of image paths, or data.text.")
    if not isinstance(encoder, ImageEncoder):
        return BackboneInput(backbone=backbone.key, shape=encoder.input_shape())
    size = settings.image_size or architecture.image_size or encoder.shape[1:]
    height, width = np.broadcast_to(size, 2).tolist()
    channels = max(encoder.shape[0], len(architecture.mean or ()))
    return BackboneInput(
        backbone=backbone.key, image_size=(height, width), shape=[channels, height, width]
    )


@dataclass
class _FeatureCache:
    backbone: Backbone
    wanted: BackboneInput
    preprocessor: BackbonePreprocessor
    folder: Path
    device: torch.device
    tell: Callable[[str], None]

    def feature_splits(
        self, inputs: dict[str, Split], sources: dict[str, Split]
    ) -> dict[str, Split]:
        """Each split's standardised features. Fits the scaling that `wanted` lacks on train."""
        features = {name: self._features(name, inputs[name], sources[name]) for name in inputs}
        if self.device != CPU:  # The device may be a worker's next.
            on_device(self.backbone.network(), CPU)
            torch.cuda.empty_cache()
        mean, spread = features["train"].mean(0, np.float64), features["train"].std(0, np.float64)
        # A unit that hardly ever fires must not be blown up.
        scale = np.maximum(spread, 0.1 * spread.mean()) if spread.any() else np.ones_like(spread)
        mean = np.array(self.wanted.mean or mean, np.float32)
        scale = np.array(self.wanted.scale or scale, np.float32)
        self.wanted.mean, self.wanted.scale = mean.tolist(), scale.tolist()
        splits = {}
        for name, source in sources.items():
            splits[name] = same_examples(ArraySplit((features[name] - mean) / scale), source)
            if name != "test" and _augments(source):
                live = FeatureSplit(inputs[name], self.backbone, mean.tolist(), scale.tolist())
                live.unaugmented, splits[name] = splits[name], live
        return splits

    def _features(self, name: str, inputs: Split, source: Split) -> np.ndarray:
        """[N, D], from the cache if it has these very examples."""
        if not len(inputs):
            return np.zeros((0, self.wanted.width), np.float32)
        file = self._file(source)
        cached = read_cached(file) if file else None
        if cached is not None:
            return np.array(cached)
        self.tell(f"Running {self.backbone.architecture.name} on {len(inputs):,} {name} examples.")
        rows = np.arange(len(inputs))
        found = compute_features(self.backbone, inputs.to(self.device), rows, self.device)
        if not found.isfinite().all():
            raise InputError(
                f"The backbone gives features that are not numbers on {name} examples."
            )
        features = found.cpu().numpy()
        if file:
            write_cached(file, features)
        return features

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
            self.preprocessor.to_json(),
        ]
        key = hashlib.sha256(json.dumps(about).encode() + digests.tobytes()).hexdigest()
        return self.folder / "features" / f"{key[:32]}.npy"


def _augments(split: Split) -> bool:
    if isinstance(split, ImageSplit):
        return bool(split.padding or split.flip)
    return isinstance(split, DatasetSplit) and split.random
