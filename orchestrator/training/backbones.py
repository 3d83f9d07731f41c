"""What a config with backbones loads, and the defaults that it trains with."""

import json
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from members.backbones.architecture import Purpose
from members.backbones.backbone import Backbone
from members.backbones.loading import BackboneUse, with_backbones
from members.data.batches import BatchSampler
from members.data.disk.pieces import Mapper, map_here
from members.data.loading import Data
from members.specs import Finetune, LoraConfig, MemberConfig
from orchestrator.config.schema import Config, MemberSettings


class _Recipe(NamedTuple):
    lr: float
    head_factor: float
    """On the head's learning rate, where the backbone trains too."""
    batch_size: int
    epochs: int
    fewest_steps: int


# From the cheapest to the dearest.
RECIPES: dict[Finetune, _Recipe] = {
    "head": _Recipe(8e-3, 1, 256, 12, 300),
    "lora": _Recipe(1e-3, 3, 32, 4, 200),
    "full": _Recipe(1e-4, 30, 32, 4, 200),
}
_MOST_EPOCHS = 50
# A head's recipe suits about so many classes. With fewer, it overfits within an epoch or two.
_RECIPE_OUTPUTS = 64
# The sum of lr * weight_decay over a head's steps, so that it decays alike on data of any size.
_TOTAL_DECAY = 2.5


def load_backbones(
    config: Config, released: bool = False, earlier_keys: Collection[str] = ()
) -> list[BackboneUse | None]:
    """One for each kind of member. Kinds that name the same backbone share it.

    `earlier_keys` are those of the run that this one starts from, whose inputs then stand.
    """
    uses = _load_backbones(config, released and not earlier_keys)
    if earlier_keys and any(use.backbone.key not in earlier_keys for use in uses if use):
        return _load_backbones(config, released=True)
    return uses


def _load_backbones(config: Config, released: bool) -> list[BackboneUse | None]:
    loaded: dict[str, Backbone] = {}
    uses: list[BackboneUse | None] = []
    purpose = Purpose(text=config.data.text is not None, released=released)
    for kind in config.ensemble.kinds():
        key = json.dumps([kind.backbone, kind.backbone_args], sort_keys=True)
        if kind.backbone and key not in loaded:
            loaded[key] = Backbone.pretrained(kind.backbone, kind.backbone_args, purpose)
        uses.append(BackboneUse(loaded[key], kind.finetune == "head") if kind.backbone else None)
    return uses


def largest_image(config: Config, uses: list[BackboneUse | None]) -> tuple[int, int] | None:
    """The size beyond which no member sees images, if backbones alone decide that."""
    sizes: list[Any] = [use.backbone.architecture.image_size for use in uses if use]
    if config.data.image_size:
        sizes = [np.broadcast_to(config.data.image_size, 2) if all(uses) else None]
    if not sizes or any(size is None for size in sizes):
        return None
    height, width = np.max(sizes, axis=0).tolist()
    return height, width


def through_backbones(
    data: Data,
    uses: list[BackboneUse | None],
    config: Config,
    tell: Callable[[str], None],
    fitted: dict[str, Any] | None = None,
    mapper: Mapper = map_here,
) -> Data:
    may_use_gpu = config.cluster.device != "cpu"
    return with_backbones(data, uses, config.data, may_use_gpu, tell, fitted, mapper)


def on_backbone(member: MemberConfig, kind: MemberSettings, inputs: str) -> MemberConfig:
    """The config of a member whose model is the head on the inputs of that name."""
    member = replace(member, inputs=inputs, finetune=kind.finetune)
    if kind.finetune == "lora":
        targets = None if kind.lora_targets is None else tuple(kind.lora_targets)
        member = replace(member, lora=LoraConfig(kind.lora_rank, kind.lora_blocks, targets))
    if kind.finetune != "head":
        factors = {"head": (RECIPES[kind.finetune].head_factor, 1.0)}
        member = replace(member, optimizer=replace(member.optimizer, factors=factors))
    return member


def backbone_settings(config: Config, data: Data, unset: list[str]) -> dict[str, object]:
    """The values of the unset keys. In a mixed ensemble, each kind gets its own optimiser."""
    train, rows = config.train, len(data.splits["train"])
    kinds = config.ensemble.kinds()
    chosen: dict[str, Any] = {}
    if all(kind.backbone for kind in kinds):
        recipe = RECIPES[max((kind.finetune for kind in kinds), key=list(RECIPES).index)]
        small = min(recipe.batch_size, max(16, rows // 8))
        chosen["batch_size"] = small if "batch_size" in unset else train.batch_size
        per_epoch = BatchSampler(rows, chosen["batch_size"], 1, 0).steps_per_epoch
        enough = max(recipe.epochs, min(_MOST_EPOCHS, math.ceil(recipe.fewest_steps / per_epoch)))
        chosen["epochs"] = enough if "epochs" in unset else train.epochs
        if config.data.use_columns and len(data.splits["validation"]):
            # A table's labels are noisy, and a head soon learns the noise from so many features.
            chosen["patience"] = max(2, math.ceil(chosen["epochs"] / 4))
        chosen["warmup_epochs"] = round(0.05 * chosen["epochs"], 2)
    batch_size, epochs = (chosen.get(key, getattr(train, key)) for key in ("batch_size", "epochs"))
    steps = BatchSampler(rows, batch_size, epochs, 0).total_steps
    for kind in (kind for kind in kinds if kind.backbone):
        own: dict[str, Any] = {"l2": 0.0}
        own["optimizer"] = kind.optimizer or ("adamw" if "optimizer" in unset else train.optimizer)
        if own["optimizer"] != "sgd":
            own["lr"] = RECIPES[kind.finetune].lr
            if config.data.use_columns and kind.finetune == "head":
                slower = min(1, math.sqrt(data.info.outputs / _RECIPE_OUTPUTS))
                own["lr"] = float(f"{own['lr'] * slower:.2g}")
        if own["optimizer"] == "adamw":
            decay = min(1.0, _TOTAL_DECAY / (RECIPES["head"].lr * steps))
            own["weight_decay"] = float(f"{decay:.2g}") if kind.finetune == "head" else 0.01
        if not config.ensemble.members:
            return chosen | own
        for key, value in own.items():
            if key in unset and getattr(kind, key) is None:
                setattr(kind, key, value)
    return chosen
