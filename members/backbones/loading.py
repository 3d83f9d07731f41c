"""Turns loaded data into what members on backbones train on, computing features once."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.io.errors import InputError
from members.backbones.backbone import Backbone
from members.backbones.features import FeatureCache
from members.backbones.joining import content_encoder, with_columns
from members.backbones.preprocessing import (
    PLAIN,
    BackboneInput,
    BackbonePreprocessor,
    joined,
    truncation_warnings,
)
from members.backbones.splits import TokenSplit
from members.data.base import Split
from members.data.disk.pieces import Mapper, map_here
from members.data.images.encoder import ImageEncoder
from members.data.loading import Data
from members.data.settings import DataSettings
from members.data.tabular.encoder import TableEncoder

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
    may_use_gpu: bool = False,
    tell: Callable[[str], None] = lambda _: None,
    fitted: Mapping[str, Any] | None = None,
    mapper: Mapper = map_here,
) -> Data:
    """The same examples as inputs for each kind of member; None stands for one without a backbone.

    `tell` announces each wait for features, and `mapper` computes those that go to disk. `fitted`
    is an earlier model's `inputs`, whose scaling of the features then stands.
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
        inputs = {n: preprocessor.backbone_inputs(wanted, s) for n, s in sources.items()}
        warnings += backbone.warnings + truncation_warnings(itertools.chain(*inputs.values()))
        train = inputs["train"][0]
        wanted.width = backbone.check(train.inputs(np.arange(min(len(train), _PROBE_EXAMPLES))))
        if isinstance(train, TokenSplit):
            wanted.shape = [train.max_tokens]
        if use.frozen:
            encoder = content_encoder(plain.encoder)
            cache = FeatureCache(backbone, wanted, encoder, settings, may_use_gpu, tell, mapper)
            inputs = cache.feature_splits(inputs, sources)
        parts[name] = {n: with_columns(inputs[n], s, use.frozen) for n, s in sources.items()}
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
    encoder = content_encoder(data.preprocessor.encoder)
    if isinstance(encoder, ImageEncoder) and encoder.fractions:
        parts.append("fractions")
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _describe(backbone: Backbone, data: Data, settings: DataSettings) -> BackboneInput:
    """Refuses data of another kind than the backbone's."""
    encoder, architecture = content_encoder(data.preprocessor.encoder), backbone.architecture
    if encoder is None and not architecture.takes_text:
        raise InputError(
            f"data.text is set, but the backbone {architecture.name} has no tokenizer."
        )
    if architecture.takes_text and encoder is not None:
        raise InputError(
            f"The backbone {architecture.name} takes text. Set data.text to its column."
        )
    if isinstance(encoder, TableEncoder):
        raise InputError("On a table, a backbone needs a column of image paths, or data.text.")
    if encoder is None:
        return BackboneInput(backbone=backbone.key)
    if not isinstance(encoder, ImageEncoder):
        return BackboneInput(backbone=backbone.key, shape=encoder.input_shape())
    size = settings.image_size or architecture.image_size or encoder.shape[1:]
    height, width = np.broadcast_to(size, 2).tolist()
    channels = max(encoder.shape[0], len(architecture.mean or ()))
    return BackboneInput(
        backbone=backbone.key, image_size=(height, width), shape=[channels, height, width]
    )
