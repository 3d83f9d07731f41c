"""Reads and writes weights, never as a pickle that could run code."""

import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from analysis.io.errors import InputError

# Marks a trained member's file, which is then known for one wherever it is copied.
MEMBER = {"ensemblage": "member"}


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Copied, since safetensors refuses views and tied weights.
    return safetensors.torch.save(
        {
            name: tensor.detach().to("cpu", copy=True).contiguous()
            for name, tensor in tensors.items()
        },
        metadata,
    )


def unpack(packed: bytes) -> dict[str, Tensor]:
    return safetensors.torch.load(packed)


def read_starting_weights(path: Path) -> bytes:
    """A .safetensors file, or a state dict from torch.save."""
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
            state = state.get("state_dict", state)
        return pack(state)
    except FileNotFoundError:
        raise InputError(f"The weights file {path} does not exist.") from None
    except Exception:
        raise InputError(
            f"{path} holds no plain state dict. Save one with torch.save(model.state_dict(), FILE) "
            "or as .safetensors; a pickled model is not opened."
        ) from None


def is_member_file(path: Path) -> bool:
    """Whether a run wrote it. Released versions left no mark but the name."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            marked = file.metadata() == MEMBER
    except (OSError, safetensors.SafetensorError):
        return False
    return marked or re.fullmatch(r"member-\d+\.safetensors", path.name) is not None


def start_from(module: nn.Module, packed: bytes, origin: str) -> None:
    """Loads starting weights. An output layer of another size stays fresh."""
    given, own = unpack(packed), module.state_dict()
    head = _layer(list(dict(module.named_parameters()))[-1])
    fresh = []
    for name, tensor in own.items():
        if name in given and (nn.parameter.is_lazy(tensor) or given[name].shape == tensor.shape):
            continue
        if head and _layer(name) == head:
            fresh.append(name)
        elif not name.endswith("num_batches_tracked"):
            found = f"has shape {list(given[name].shape)}" if name in given else "is missing"
            raise InputError(
                f"{origin} does not fit the model: '{name}' {found}, "
                f"where the model has {list(tensor.shape)}."
            )
    module.load_state_dict({k: v for k, v in given.items() if k not in fresh}, strict=False)


def _layer(name: str) -> str:
    """'head' for 'head.weight', and '3' for a tabular member's 'weight3'."""
    return name.rpartition(".")[0] or name.removeprefix("weight").removeprefix("bias")
