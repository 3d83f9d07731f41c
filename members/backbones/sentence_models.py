"""Applies what a model of sentence-transformers declares, without that library."""

from typing import Any

from analysis.io.errors import InputError
from members.backbones import hub
from members.backbones.architecture import Pretrained
from members.backbones.pooling import Pooling

# Ours, by the name in `pooling_mode`, and by the flag that older models set in its place.
_POOLINGS: tuple[tuple[Pooling, str, str], ...] = (
    ("first", "cls", "cls_token"),
    ("max", "max", "max_tokens"),
    ("mean", "mean", "mean_tokens"),
    ("mean_sqrt_length", "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("weighted_mean", "weightedmean", "weightedmean_tokens"),
    ("last", "lasttoken", "lasttoken"),
)


def apply_sentence_settings(found: Pretrained, name: str, revision: str) -> None:
    """Sets its pooling, token limit, lower-casing and default prompt, if it is such a model."""
    from tokenizers import normalizers

    modules = hub.read_json(name, "modules.json", revision)
    if modules is None:
        return
    settings = hub.read_json(name, "sentence_bert_config.json", revision) or {}
    model = hub.read_json(name, "config_sentence_transformers.json", revision) or {}
    for module in modules:
        if module["type"].endswith(".Pooling"):
            file = f"{module['path']}/config.json"
            found.architecture.pooling = _pooling(hub.read_json(name, file, revision) or {})
    found.max_tokens = settings.get("max_seq_length")

    steps: list[Any] = []
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name"))
    if prompt:
        steps.append(normalizers.Prepend(prompt))
    if settings.get("do_lower_case"):
        steps.append(normalizers.Lowercase())
    backend = getattr(found.tokenizer, "backend_tokenizer", None)
    if steps and backend is not None:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*steps, *own])


def _pooling(config: dict[str, Any]) -> Pooling | list[Pooling]:
    flagged = [mode for _, mode, flag in _POOLINGS if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    ours = {mode: own for own, mode, _ in _POOLINGS}
    chosen = []
    for mode in [modes] if isinstance(modes, str) else modes:
        if mode not in ours:
            raise InputError(f"The backbone declares the pooling {mode!r}, which is not known.")
        chosen.append(ours[mode])
    return chosen[0] if len(chosen) == 1 else chosen
