"""The step from the data's own inputs to those of members on a backbone, and those members."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.text import counted
from members import references
from members.backbones.architecture import Architecture
from members.backbones.backbone import Backbone
from members.backbones.finetuned import FullMember, LoraMember
from members.backbones.joining import content_encoder, contents_of, with_columns
from members.backbones.lora import AdaptedBackbone
from members.backbones.splits import (
    FeatureSplit,
    NamedSplits,
    PixelSplit,
    TokenSplit,
    same_examples,
)
from members.data.arrays import ArraySplit
from members.data.base import Inputs, Split
from members.data.encoder import Stored
from members.data.images.encoder import ImageEncoder
from members.data.multimodal import MultimodalEncoder
from members.data.preprocessing import Prepared, Preprocessor
from members.data.settings import DataSettings
from members.data.text import TextSplit
from members.specs import LoraConfig, MemberConfig

BACKBONES_DIR = "backbones"
PLAIN = "plain"
"""The name of the inputs of members that have no backbone."""


class BackboneInput(Stored):
    """What members on one backbone are given: its features, or else its own inputs."""

    backbone: str = Field(pattern="^[0-9a-f]+$")
    """Its key."""
    image_size: tuple[int, int] | None = None
    shape: Any = None
    """Of the backbone's input, as in DataInfo; for text, the most tokens."""
    width: int = 0
    """The number of features."""
    mean: list[float] | None = None
    scale: list[float] | None = None
    """What features are standardised with, where members are given those: `width` values for
    each text or image of an example."""

    def scaling(self, content: int) -> tuple[list[float], list[float]]:
        """The mean and scale for one of an example's texts or images."""
        assert self.mean is not None and self.scale is not None
        own = slice(content * self.width, (content + 1) * self.width)
        return self.mean[own], self.scale[own]


@dataclass
class BackbonePreprocessor(Preprocessor):
    """Preprocessing that goes on through backbones. It also puts members together from heads."""

    backbones: dict[str, Backbone] = field(default_factory=dict)
    inputs: dict[str, BackboneInput | None] = field(default_factory=dict)
    """By name; None for PLAIN. With more than one, a batch is a dict of them."""
    names: list[str] = field(default_factory=list)
    """In training, the name of the inputs of each of the config's kinds of member."""
    _adapted: dict[tuple[str, LoraConfig], AdaptedBackbone] = field(default_factory=dict)

    def prepare(
        self, raw: Any, settings: DataSettings | None = None, diagnostics: Diagnostics | None = None
    ) -> Prepared:
        diagnostics = diagnostics or Diagnostics()
        prepared, parts = super().prepare(raw, settings, diagnostics), {}
        for name, wanted in self.inputs.items():
            if wanted is None:
                parts[name] = prepared.split
                continue
            contents = self.backbone_inputs(wanted, prepared.split)
            for warning in truncation_warnings(contents):
                diagnostics.warn(warning, topic=("cut", name))
            if wanted.mean:
                backbone = self.backbones[wanted.backbone]
                contents = [
                    FeatureSplit(content, backbone, *wanted.scaling(k))
                    for k, content in enumerate(contents)
                ]
            parts[name] = with_columns(contents, prepared.split, bool(wanted.mean))
        return replace(prepared, split=joined(parts))

    def backbone_inputs(self, wanted: BackboneInput, split: Split) -> list[Split]:
        """The split's contents as the backbone takes them. A Dataset or array passes as it is."""
        backbone, encoder = self.backbones[wanted.backbone], content_encoder(self.encoder)
        found = []
        for content in contents_of(split):
            if isinstance(content, TextSplit):
                content = same_examples(TokenSplit(content.texts.to_pylist(), backbone), content)
            elif isinstance(encoder, ImageEncoder) and wanted.image_size:
                content = PixelSplit(content, encoder, backbone, wanted.image_size)
            found.append(content)
        return found

    def through_backbones(self, encoded: Inputs) -> Inputs:
        """What `prepare` would serve for one batch of images or tokens, in a form for export."""
        parts: dict[str, Any] = {}
        for name, wanted in self.inputs.items():
            parts[name] = encoded
            if wanted is None:
                continue
            backbone = self.backbones[wanted.backbone]
            if isinstance(self.encoder, ImageEncoder) and wanted.image_size:
                assert isinstance(encoded, Tensor)
                none = ArraySplit(np.empty(0))
                resizer = PixelSplit(none, self.encoder, backbone, wanted.image_size)
                parts[name] = resizer.transform(encoded)
            if wanted.mean:
                features = backbone.features(backbone.network(), parts[name]).float()
                parts[name] = (features - torch.tensor(wanted.mean)) / torch.tensor(wanted.scale)
        return parts if len(parts) > 1 else next(iter(parts.values()))

    def input_shape(self) -> Any:
        """As in DataInfo."""
        shapes = {name: self._input_shape(wanted) for name, wanted in self.inputs.items()}
        return shapes if len(shapes) > 1 else next(iter(shapes.values()))

    def head_shape(self, config: MemberConfig) -> Any:
        """The input shape of the model that the config names."""
        wanted = self.inputs[config.inputs or PLAIN]
        return self.encoder.input_shape() if wanted is None else [self._head_width(wanted)]

    def complete(self, head: nn.Module, config: MemberConfig) -> nn.Module:
        """The member that ends in this head."""
        name, member = config.inputs or PLAIN, head
        has_columns = isinstance(self.encoder, MultimodalEncoder)
        if (wanted := self.inputs[name]) and config.finetune == "full":
            member = FullMember(self.backbones[wanted.backbone], head, has_columns)
        elif wanted and config.lora is not None:
            key = wanted.backbone, config.lora
            if key not in self._adapted:
                self._adapted[key] = AdaptedBackbone(self.backbones[wanted.backbone], config.lora)
            member = LoraMember(self._adapted[key], head, has_columns)
        if len(self.inputs) > 1:
            member.register_forward_pre_hook(functools.partial(_select, name), with_kwargs=True)
        return member

    def locate(self, name: str, factory: str) -> None:
        """Says where this node has the code of the backbone behind these inputs, for `save`."""
        references.resolve(factory)  # What it imports is stored with it.
        if wanted := self.inputs[name]:
            self.backbones[wanted.backbone].architecture.name = factory

    def save(
        self, folder: Path, configs: Iterable[MemberConfig], others: Iterable[Path] = ()
    ) -> dict[str, Any]:
        """Writes the backbones into a model's folder, and returns their part of model.json.

        `others` are models whose copy of the same weights may be linked to.
        """
        frozen = {
            own.backbone
            for c in configs
            if c.finetune != "full" and (own := self.inputs[c.inputs or PLAIN])
        }
        others, described = list(others), {}
        for key, backbone in self.backbones.items():
            copies = [other / BACKBONES_DIR / key for other in others]
            backbone.save(folder / BACKBONES_DIR / key, key in frozen, copies)
            described[key] = backbone.architecture.model_dump(mode="json") | {
                "frozen": key in frozen
            }
        inputs = {name: own and own.model_dump(mode="json") for name, own in self.inputs.items()}
        return {"backbones": described, "inputs": inputs}

    @classmethod
    def load(cls, folder: Path, description: dict[str, Any]) -> Self:
        """From model.json, in which the names of factories must lead to their code."""
        try:
            inputs = {n: own and BackboneInput(**own) for n, own in description["inputs"].items()}
            stored = {
                own.backbone: dict(description["backbones"][own.backbone])
                for own in inputs.values()
                if own
            }
            frozen = {key: about.pop("frozen") for key, about in stored.items()}
            architectures = {key: Architecture(**about) for key, about in stored.items()}
        except (KeyError, TypeError, ValidationError):
            raise InputError("The model's description of its backbones is damaged.") from None
        backbones = {
            key: Backbone.load(folder / BACKBONES_DIR / key, architecture, frozen[key])
            for key, architecture in architectures.items()
        }
        encoder = Preprocessor.from_json(description["preprocessor"]).encoder
        return cls(encoder, backbones=backbones, inputs=inputs)

    def _head_width(self, wanted: BackboneInput) -> int:
        if isinstance(self.encoder, MultimodalEncoder):
            return len(self.encoder.contents) * wanted.width + self.encoder.input_shape()[0]
        return wanted.width

    def _input_shape(self, wanted: BackboneInput | None) -> Any:
        if wanted is None:
            return self.encoder.input_shape()
        if wanted.mean:
            return [self._head_width(wanted)]
        if isinstance(self.encoder, MultimodalEncoder):
            return [*(wanted.shape for _ in self.encoder.contents), self.encoder.input_shape()]
        return wanted.shape

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adapted": {}}


def joined(parts: dict[str, Split]) -> Split:
    return NamedSplits(parts) if len(parts) > 1 else next(iter(parts.values()))


def truncation_warnings(splits: Iterable[Split]) -> list[str]:
    cut = [split for split in splits if isinstance(split, TokenSplit) and split.truncated]
    if not cut:
        return []
    count = counted(sum(split.truncated for split in cut), "text")
    return [f"Cut {count} to the first {cut[0].max_tokens} tokens (backbone_args.max_tokens)."]


def _select(name: str, _: nn.Module, __: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    return NamedSplits.select(inputs, name), {}
