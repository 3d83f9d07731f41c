"""Backbones of the library transformers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from analysis.io.errors import InputError
from members.backbones import hub, image_processors
from members.backbones.architecture import Architecture, Pretrained, Purpose, require
from members.backbones.pooling import Pooling
from members.backbones.sentence_models import apply_sentence_settings

# Any other attention is a package or a download of its own.
_ATTENTION = ("sdpa", "eager")


def from_hugging_face(name: str, args: dict[str, Any], purpose: Purpose) -> Pretrained:
    transformers = require("transformers", f"The backbone hf:{name}")
    if "trust_remote_code" in args:
        raise InputError(
            "Code from a hub is never run. Load such a model in a factory of your own."
        )
    revision = args.pop("revision", "main")
    # Without a network, asking the hub about each file would take minutes of retries.
    place = {
        "revision": revision,
        "trust_remote_code": False,
        "local_files_only": hub.is_cached(name, revision),
    }
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
        raise _only_adapters(name)
    with _quiet(transformers):
        whole = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **place, **args)
    if getattr(whole, "peft_config", None):
        raise _only_adapters(name)
    architecture = _describe(name, whole, purpose)
    found = Pretrained(architecture, _part_in_use(whole, architecture))
    takes_text = architecture.tower != "vision_model" and whole.main_input_name == "input_ids"
    if takes_text or architecture.tower == "text_model":
        found.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **place)
        if len(found.tokenizer) <= len(found.tokenizer.all_special_tokens):
            raise InputError(f"hf:{name} has no tokenizer files.")
        if not purpose.released:
            _apply_text_settings(found, name, revision)
        return found
    if architecture.tower is None and whole.main_input_name != "pixel_values":
        raise InputError(f"hf:{name} takes {whole.main_input_name}, neither text nor images.")
    processor = transformers.AutoImageProcessor.from_pretrained(name, **place)
    image_processors.read_settings(found, processor)
    if not purpose.released:
        image_processors.match_colours(found, processor)
    architecture.pooling = _image_pooling(found.network, purpose.released)
    return found


def build_untrained(architecture: Architecture) -> nn.Module:
    name, config = architecture.name, dict(architecture.config)
    transformers = require("transformers", f"The backbone hf:{name}")
    attention = config.pop("attention")
    if attention not in _ATTENTION:
        raise InputError(f"The attention of hf:{name} must be sdpa or eager, not {attention!r}.")
    whole = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(**config),
        attn_implementation=attention,
        trust_remote_code=False,
        dtype=torch.float32,
    )
    return _part_in_use(whole, architecture)


def _describe(name: str, whole: Any, purpose: Purpose) -> Architecture:
    config = json.loads(whole.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    config["attention"] = "sdpa" if whole.config._attn_implementation == "sdpa" else "eager"
    architecture = Architecture(
        library="hf", name=Path(name).name if Path(name).exists() else name, config=config
    )
    if hasattr(whole, "vision_model") and hasattr(whole, "text_model"):
        architecture.tower = "text_model" if purpose.text else "vision_model"
        if purpose.text and config["model_type"] != "clip":
            raise InputError(f"hf:{name} pairs text with images, and serves here only for images.")
    return architecture


def _part_in_use(whole: Any, architecture: Architecture) -> Any:
    if architecture.tower is not None:
        return getattr(whole, architecture.tower)
    network = whole.get_encoder() if whole.config.is_encoder_decoder else whole
    network.config.use_cache = False
    return network


def _apply_text_settings(found: Pretrained, name: str, revision: str) -> None:
    if found.architecture.config["model_type"] in ("clip", "clip_text_model"):
        found.architecture.pooling = "last"
    try:
        apply_sentence_settings(found, name, revision)
    except hub.HubUnreachableError as error:
        found.warnings.append(
            f"{error} Any pooling or token limit that it declares for sentence-transformers is "
            "unknown, and not applied. Train once with the hub in reach."
        )


def _image_pooling(network: Any, released: bool) -> Pooling:
    class_tokens = ("cls_token",) if released else ("cls_token", "class_embedding")
    config = network.config
    # BEiT's class token may be untrained, and SigLIP pools by attention.
    has_pooler = getattr(config, "use_mean_pooling", False) or (
        config.model_type.startswith("siglip") and getattr(config, "vision_use_head", True)
    )
    if has_pooler and not released:
        return "pooler"
    has_token = any(path.endswith(class_tokens) for path, _ in network.named_parameters())
    return "first" if has_token else "mean"


def _only_adapters(name: str) -> InputError:
    return InputError(
        f"hf:{name} holds adapters, not a whole model. Merge them into their base model with "
        "peft's merge_and_unload(), and save that."
    )


@contextmanager
def _quiet(transformers: ModuleType) -> Iterator[None]:
    """Hides the progress bar of loading weights, which would appear even under quiet=True."""
    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers.logging.enable_progress_bar()
