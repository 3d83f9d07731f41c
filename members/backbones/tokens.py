"""The tokenizer that is stored with a backbone, and how many tokens it lets through."""

from typing import Any

import torch
from torch import nn

from analysis.io.errors import InputError
from members.backbones.architecture import Pretrained

_MOST_TOKENS = 512


def stored_tokenizer(found: Pretrained, asked: int | None, released: bool) -> str:
    """The JSON of a tokenizer that cuts texts and pads none. `asked` is the user's limit."""
    given, name = found.tokenizer, found.architecture.name
    backend: Any = getattr(given, "backend_tokenizer", given)
    if not hasattr(backend, "to_str"):
        raise InputError(f"The tokenizer of {name} is not one of the package tokenizers.")
    tokenizer = backend.from_str(backend.to_str())
    tokenizer.no_padding()
    config = getattr(found.network, "config", None)
    positions = getattr(config, "max_position_embeddings", _MOST_TOKENS)
    declared = found.max_tokens or getattr(given, "model_max_length", _MOST_TOKENS)
    if released and positions > 0:
        tokenizer.enable_truncation(asked or min(declared, positions, _MOST_TOKENS))
        return str(tokenizer.to_str())

    side = getattr(given, "truncation_side", "right")
    if given is backend and backend.truncation:
        declared, side = backend.truncation["max_length"], backend.truncation["direction"]
    usable = _usable_positions(found.network)
    limit = asked or min(declared, usable or _MOST_TOKENS, _MOST_TOKENS)
    # Rotary and relative positions go on beyond the length of training.
    if usable is not None and limit > usable and not _takes(found.network, usable + 1):
        found.warnings.append(
            f"{name} takes at most {usable} tokens, not backbone_args.max_tokens={limit}."
        )
        limit = usable
    tokenizer.enable_truncation(limit, direction=side)
    return str(tokenizer.to_str())


def _usable_positions(network: nn.Module) -> int | None:
    """None where the network states no limit, as XLNet does with -1."""
    positions = getattr(getattr(network, "config", None), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return None
    for path, layer in network.named_modules():
        is_table = isinstance(layer, nn.Embedding) and path.endswith("position_embeddings")
        if is_table and layer.padding_idx is not None:  # RoBERTa counts from after its padding.
            return min(positions, layer.num_embeddings - layer.padding_idx - 1)
    return positions


@torch.no_grad()
def _takes(network: Any, length: int) -> bool:
    # Any token but that of padding, which has no position.
    token = 1 if getattr(network.config, "pad_token_id", None) == 0 else 0
    tokens = torch.full((1, length), token)
    try:
        network(input_ids=tokens, attention_mask=torch.ones_like(tokens))
    except (IndexError, RuntimeError, ValueError):
        return False
    return True
