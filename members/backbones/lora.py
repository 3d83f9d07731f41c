"""Low-rank adapters of each member's own on one frozen backbone (Hu et al. 2021).

peft adds the adapter layers, once. Each member calls that network with its own adapter weights.
"""

import copy
import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from analysis.io.errors import InputError
from analysis.io.text import listed
from members.backbones.architecture import require
from members.backbones.backbone import Backbone, on_device
from members.data.base import Inputs
from members.randomness import CPU, preserved_globals
from members.specs import LoraConfig

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_recorded: ContextVar[dict["AdaptedBackbone", list[Any]] | None] = ContextVar(
    "_recorded", default=None
)


@contextmanager
def one_batch() -> Iterator[None]:
    """Declares that all members are called on the same inputs, so that they can share work."""
    token = _recorded.set({})
    try:
        yield
    finally:
        _recorded.reset(token)


class AdaptedBackbone:
    """The backbone's own tensors, with adapter layers in its last blocks.

    Within `one_batch`, the modules below those blocks run for the first member alone, and hand
    the same outputs to the others. That needs no knowledge of the network's forward method.
    """

    def __init__(self, backbone: Backbone, config: LoraConfig) -> None:
        peft = require("peft", "ensemble.finetune=lora")
        self.backbone, frozen = backbone, backbone.network()
        tensors = itertools.chain(frozen.parameters(), frozen.buffers())
        self._network = copy.deepcopy(frozen, {id(tensor): tensor for tensor in tensors})
        blocks = find_blocks(frozen)
        if config.blocks is not None and config.blocks > len(blocks):
            raise InputError(
                f"lora_blocks={config.blocks}, but {backbone.architecture.name} has {len(blocks)}."
            )
        blocks = blocks[-(config.blocks or 0) :]
        self.targets = _targets(frozen, blocks, config.targets, peft)
        settings = peft.LoraConfig(
            r=config.rank,
            lora_alpha=2 * config.rank,
            target_modules=self.targets,
            fan_in_fan_out=type(frozen.get_submodule(self.targets[0])).__name__ == "Conv1D",
        )
        with preserved_globals(CPU):
            peft.inject_adapter_in_model(settings, self._network)
        self._shapes = {n: p.shape for n, p in self._network.named_parameters() if p.requires_grad}
        self._network.eval().requires_grad_(False)

        self._lock = threading.Lock()  # A server may predict in several threads.
        self._is_below = False
        self._recording: list[Any] | None = None
        self._replaying: Iterator[Any] | None = None
        for module in _registered_before(self._network, blocks[0]):
            module.forward = functools.partial(self._once, module.forward)
        for layer in (blocks[0], *self.targets):
            self._network.get_submodule(layer).register_forward_pre_hook(self._leave_shared_part)

    def new_adapters(self) -> nn.Module:
        """One member's weights, named and initialised as by peft: at first they do nothing."""
        adapters = nn.Module()
        for name, shape in self._shapes.items():
            *path, leaf = name.split(".")
            parent, weight = adapters, torch.zeros(shape)
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            if "lora_A" in path:
                nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
            parent.register_parameter(leaf, nn.Parameter(weight))
        return adapters

    def features(self, adapters: nn.Module, inputs: Inputs) -> Tensor:
        """[n, D] with these adapters."""
        weights: dict[str, Tensor] = dict(adapters.named_parameters())
        recorded = _recorded.get()

        def call(*args: Any, **kwargs: Any) -> Any:
            self._is_below = recorded is not None
            return torch.func.functional_call(
                self._network, weights, args, kwargs, tie_weights=False
            )

        with self._lock:
            on_device(self._network, next(iter(weights.values())).device)
            if recorded is not None and self in recorded:
                self._replaying = iter(recorded[self])
            elif recorded is not None:
                self._recording = recorded[self] = []
            try:
                return self.backbone.features(call, inputs)
            finally:
                self._recording = self._replaying = None

    def _once(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Copies, because the next layer may work in place.
        if self._is_below and self._replaying is not None:
            return copy.deepcopy(next(self._replaying))
        output = forward(*args, **kwargs)
        if self._is_below and self._recording is not None:
            self._recording.append(copy.deepcopy(output))
        return output

    def _leave_shared_part(self, *_: Any) -> None:
        self._is_below = False


def find_blocks(network: nn.Module) -> list[str]:
    """The names of the repeated blocks, such as a transformer's layers.

    They are the most frequent kind of entry in the network's lists that holds half its weights.
    """
    by_type: dict[type, list[str]] = defaultdict(list)
    for path, parent in network.named_modules():
        for name, child in parent.named_children() if isinstance(parent, _CONTAINERS) else ():
            if _adaptable(child) and not isinstance(child, _CONTAINERS):
                by_type[type(child)].append(f"{path}.{name}".lstrip("."))

    def size(names: list[str]) -> int:
        found = (_adaptable(network.get_submodule(name)).values() for name in names)
        return sum(next(layer.parameters()).numel() for layers in found for layer in layers)

    large = [names for names in by_type.values() if 2 * size(names) >= size([""])]
    return max(large, key=len, default=list(_adaptable(network)))


def _adaptable(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Its linear layers and dense convolutions. Conv1D is the linear layer of GPT-2."""
    # Attention of torch's own reads its output layer's weights, and never calls it.
    unused = [part.out_proj for part in module.modules() if isinstance(part, nn.MultiheadAttention)]
    return {
        name: layer
        for name, layer in module.named_modules(prefix=prefix)
        if (isinstance(layer, nn.Linear) and layer not in unused)
        or (type(layer) is nn.Conv2d and layer.groups == 1)
        or type(layer).__name__ == "Conv1D"
    }


def _targets(
    network: nn.Module, blocks: list[str], wanted: tuple[str, ...] | None, peft: Any
) -> list[str]:
    """The layers to adapt: those wanted, else peft's choice for this kind of model, else all."""
    layers = [name for block in blocks for name in _adaptable(network.get_submodule(block), block)]
    if not layers or layers == [""]:
        raise InputError("ensemble.finetune=lora finds no linear layer or convolution to adapt.")

    def ending_in(names: Any) -> list[str]:
        return [layer for layer in layers if f".{layer}".endswith(tuple(f".{n}" for n in names))]

    if wanted is None:
        kind = getattr(getattr(network, "config", None), "model_type", None)
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind, ())
        return ending_in(usual) or layers
    if unknown := [name for name in wanted if not ending_in([name])]:
        known = dict.fromkeys(layer.rpartition(".")[2] for layer in layers)
        raise InputError(
            f"lora_targets names {listed(unknown)}, but the layers are {listed(known, 20)}."
        )
    return ending_in(wanted)


def _registered_before(network: nn.Module, block: str) -> Iterator[nn.Module]:
    """The outermost modules that come before the block, and so are likely to run before it."""
    parent = network
    for part in block.split("."):
        for name, child in parent.named_children():
            if name == part:
                break
            yield from child.children() if isinstance(child, nn.ModuleList) else [child]
        parent = parent.get_submodule(part)
