"""A frozen network that all members share: how it runs, travels to workers and is stored."""

import copy
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from analysis.io.atomic import atomic_write
from analysis.io.errors import InputError
from members import references
from members.backbones.architecture import Architecture, Purpose, cause_of
from members.backbones.libraries import build_untrained, load_pretrained
from members.backbones.pooling import pool
from members.data.base import Inputs
from members.models.building import move, use_channels_last
from members.models.weights import pack, unpack
from members.randomness import CPU, preserved_globals, seed_globals
from members.specs import is_library_backbone

WEIGHTS_FILE, TOKENIZER_FILE = "model.safetensors", "tokenizer.json"
# Texts of up to so many tokens run together; longer ones in groups of up to twice the length.
_SHORT_TEXT = 16


class Backbone:
    """Builds its network on first use, so that a worker with cached features never does.

    Attributes:
        key: A hash of the architecture, the weights and the tokenizer.
        warnings: Where it does not get the inputs that its authors or the user asked for.
    """

    def __init__(
        self,
        key: str,
        architecture: Architecture,
        weights: bytes | np.ndarray | None,
        tokenizer: str | None,
        factory: Callable[..., Any] | None = None,
    ) -> None:
        self.key, self.architecture, self.tokenizer = key, architecture, tokenizer
        self._weights, self._factory = weights, factory
        self.warnings: list[str] = []
        self._network: nn.Module | None = None
        self._original: nn.Module | None = None

    @classmethod
    def pretrained(cls, name: str, args: dict[str, Any], purpose: Purpose | None = None) -> Self:
        factory = None if is_library_backbone(name) else references.resolve(name)
        # Seeded, so that any weights that are drawn come out alike on resuming.
        with preserved_globals(CPU), torch.inference_mode(False):
            seed_globals(0, CPU)
            found = load_pretrained(name, args, factory, purpose or Purpose())
        weights = pack(found.network.state_dict())
        digest = hashlib.sha256(f"{found.architecture.identity()} {found.tokenizer}".encode())
        digest.update(weights)
        backbone = cls(
            digest.hexdigest()[:16], found.architecture, weights, found.tokenizer, factory
        )
        backbone._original, backbone.warnings = found.network, found.warnings
        return backbone

    @classmethod
    def load(cls, folder: Path, architecture: Architecture, with_weights: bool) -> Self:
        """Reads what `save` wrote. For a factory, `architecture.name` must lead to its code."""
        try:
            weights = (folder / WEIGHTS_FILE).read_bytes() if with_weights else None
            tokenizer = None
            if architecture.takes_text:
                tokenizer = (folder / TOKENIZER_FILE).read_text(encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        factory = (
            references.resolve(architecture.name) if architecture.library == "factory" else None
        )
        backbone = cls(folder.name, architecture, weights, tokenizer, factory)
        try:
            backbone.network()
        except (SafetensorError, RuntimeError, TypeError, KeyError) as error:
            raise InputError(f"The backbone in {folder} does not load: {cause_of(error)}") from None
        return backbone

    def save(self, folder: Path, with_weights: bool, copies: Iterable[Path] = ()) -> None:
        """Writes the tokenizer, and the weights or a link to those in one of `copies`."""
        if self.tokenizer is not None:
            atomic_write(folder / TOKENIZER_FILE, self.tokenizer.encode())
        if not with_weights:
            return
        folder.mkdir(parents=True, exist_ok=True)
        for other in copies:
            with suppress(OSError):
                os.link(other / WEIGHTS_FILE, folder / WEIGHTS_FILE)
                return
        atomic_write(folder / WEIGHTS_FILE, self._packed())

    def network(self) -> nn.Module:
        """The one frozen network of this process, in evaluation mode."""
        if self._network is None:
            with preserved_globals(CPU), torch.inference_mode(False):
                seed_globals(0, CPU)
                network = build_untrained(self.architecture, self._factory)
                if self._factory is not None:  # It may return a module that others use.
                    network = copy.deepcopy(network)
                network = move(network, CPU).float()
                if self._weights is not None:
                    network.load_state_dict(unpack(self._packed()))
                if self._factory is None:
                    use_channels_last(network)
            self._network, self._weights = network.eval().requires_grad_(False), None
        return self._network

    @torch.no_grad()
    def check(self, example: Inputs) -> int:
        """The number of features. Refuses a network that a saved model could not build again."""
        name, original, self._original = self.architecture.name, self._original, None
        try:
            found = self.features(self.network(), example)
        except InputError:
            raise
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
            size = self.architecture.image_size
            hint = (
                f" It was trained on images of {size[0]} by {size[1]} (data.image_size)."
                if size
                else ""
            )
            raise InputError(
                f"The backbone {name} fails on this data: {cause_of(error)}{hint}"
            ) from None
        if original is not None:
            expected = self.features(move(original, CPU).float().eval(), example)
            if not torch.allclose(found, expected, 1e-3, 1e-3 * float(expected.abs().max())):
                raise InputError(
                    f"Built again from its state_dict, the backbone {name} gives other features, "
                    "so a saved model would be wrong."
                )
        return found.shape[1]

    def features(self, call: Callable[..., Any], inputs: Inputs) -> Tensor:
        """[n, D] from `call`, which is the network or a changed copy of it."""
        if not isinstance(inputs, Tensor):
            return self._pooled(call(**inputs) if isinstance(inputs, dict) else call(*inputs))
        if not self.architecture.takes_text:
            return self._pooled(call(inputs))
        if inputs.device.type != "cpu" or torch.compiler.is_compiling():
            return self._text_features(call, inputs)
        # Most of a batch is padding, and a CPU would spend most of its time on that.
        lengths = (inputs > 0).sum(1)
        sizes = (lengths / _SHORT_TEXT).log2().ceil().clamp(min=0)
        groups = [(sizes == size).nonzero()[:, 0] for size in sizes.unique()]
        parts = [self._text_features(call, inputs[g, : lengths[g].max()]) for g in groups]
        return torch.cat(parts)[torch.cat(groups).argsort()]

    def __getstate__(self) -> dict[str, Any]:
        # As an array, which Ray keeps once for all workers on a node.
        weights = np.frombuffer(self._packed(), np.uint8)
        return vars(self) | {"_weights": weights, "_network": None, "_original": None}

    def _packed(self) -> bytes:
        if self._weights is None:
            return pack(self.network().state_dict())
        return self._weights if isinstance(self._weights, bytes) else self._weights.tobytes()

    def _text_features(self, call: Callable[..., Any], tokens: Tensor) -> Tensor:
        """`tokens` is [n, L]: each token's id plus 1, and 0 for padding."""
        mask = tokens > 0
        returned = call(input_ids=(tokens - 1).clamp(min=0), attention_mask=mask.long())
        return self._pooled(returned, mask)

    def _pooled(self, returned: Any, mask: Tensor | None = None) -> Tensor:
        """[n, D] from [n, D], from a sequence [n, L, D], or from feature maps [n, D, H, W]."""
        how = self.architecture.pooling
        if how == "pooler":
            pooled = returned.get("pooler_output") if isinstance(returned, Mapping) else None
            if not isinstance(pooled, Tensor):
                raise InputError(
                    f"The backbone {self.architecture.name} returns no pooler_output. "
                    "Set backbone_args.pooling to mean."
                )
            return pooled.flatten(1)
        if isinstance(returned, Mapping):
            returned = returned.get("last_hidden_state", next(iter(returned.values()), None))
        hidden = returned[0] if isinstance(returned, tuple | list) else returned
        if not isinstance(hidden, Tensor) or hidden.ndim not in (2, 3, 4):
            raise InputError(
                f"The backbone {self.architecture.name} must return [batch, features], "
                "[batch, tokens, features] or [batch, features, height, width]."
            )
        if hidden.ndim != 3:
            return hidden if hidden.ndim == 2 else hidden.mean((2, 3))
        if isinstance(how, list):
            return torch.cat([pool(hidden, mask, each) for each in how], dim=1)
        return pool(hidden, mask, how)


def on_device(network: nn.Module, device: torch.device) -> nn.Module:
    """Moves a shared network, which belongs to no member, to where it is about to run."""
    if any(t.device != device for t in itertools.chain(network.parameters(), network.buffers())):
        with torch.inference_mode(False):
            move(network, device)
    return network
