"""Tries a model on a few examples before training, to choose how it runs."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from analysis.io.errors import InputError
from members.data.base import Inputs
from members.data.batches import Batch, map_inputs
from members.execution.modules import LoopedMembers, StackedMembers
from members.execution.sequential import FusibleSequential
from members.models.building import ModelBuilder, has_convolutions, move, use_channels_last
from members.models.calling import call_model, input_dtype, private_copy
from members.randomness import preserved_globals
from members.specs import MemberConfig, MemberSpec, OptimizerSpec

# Larger members keep a device busy alone, so fusing them only costs memory.
_FUSE_BELOW_PARAMETERS = 1_000_000
# vmap's own cost per step is that of about this many small members.
_VMAP_FROM_MEMBERS = 4
# Wider convolutions fill a CPU's vector units alone, and run slower in groups.
_FUSE_UP_TO_CHANNELS = 16


def choose_execution(
    config: MemberConfig,
    builder: ModelBuilder,
    module: nn.Module,
    batch: Batch,
    count: int,
    fuse: bool | None,
    may_use_gpu: bool = False,
) -> MemberConfig:
    """The config with fusing and `channels_last` decided, by rule and never by a stopwatch."""
    if config.model == "tabular":
        return dataclasses.replace(config, fuse=fuse is not False)
    if config.finetune != "head":
        if fuse:
            raise InputError(
                f"fuse=true, but members with finetune={config.finetune} run one by one."
            )
        return config
    is_small = count > 1 and sum(p.numel() for p in module.parameters()) < _FUSE_BELOW_PARAMETERS
    on_cpu = fuse or (fuse is None and is_small and _gains_on_cpu(module, count))
    # A GPU waits for the launches of a small member's kernels, whatever its layers.
    if on_cpu or (fuse is None and is_small and may_use_gpu):
        obstacle = _fusion_obstacle(config, builder, batch)
        if obstacle is None and on_cpu:
            return dataclasses.replace(config, fuse=True)
        if fuse:
            raise InputError(
                f"fuse=true, but {config.model} cannot be fused: {obstacle}. Set it to auto."
            )
        config = dataclasses.replace(config, fuse_on_gpu=obstacle is None)
    channels_last = has_convolutions(module) and _takes_channels_last(module, builder, batch)
    return dataclasses.replace(config, channels_last=channels_last)


def settle_fusing(
    specs: Sequence[MemberSpec],
    builder: ModelBuilder,
    example: Inputs,
    device: torch.device,
    mixed_precision: bool,
) -> list[MemberSpec]:
    """The members as they run on this GPU: fused where a step there works.

    Its kernels are not those of the CPU that chose to fuse. Under vmap, the backward pass of
    attention fails on CUDA alone.
    """
    settled: dict[str, MemberConfig] = {}
    for spec in specs:
        config = spec.config
        if repr(config) in settled or config.model == "tabular":
            continue
        if config.fuse or config.fuse_on_gpu:
            fused = dataclasses.replace(config, fuse=True, channels_last=False)
            works = _steps_fused(fused, builder, example, device, mixed_precision)
            settled[repr(config)] = fused if works else dataclasses.replace(config, fuse=False)
    return [dataclasses.replace(s, config=settled.get(repr(s.config), s.config)) for s in specs]


@torch.enable_grad()
def _steps_fused(
    config: MemberConfig,
    builder: ModelBuilder,
    example: Inputs,
    device: torch.device,
    mixed_precision: bool,
) -> bool:
    config = dataclasses.replace(config, compile=False)
    inputs = map_inputs(lambda part: part.to(device), example)
    batch = Batch(inputs, targets=torch.empty(0), rows=np.empty(0))
    with preserved_globals(device):
        modules = [move(builder.build(config, seed, example), device) for seed in (0, 1)]
        try:
            members = StackedMembers(modules, (0, 1), config, builder.task)
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision):
                outputs = members.forward(dataclasses.replace(batch, step=0))
            outputs.sin().mean().backward()
            with torch.no_grad():
                members.forward(dataclasses.replace(batch, step=None))
        except Exception as error:
            logging.getLogger("ensemblage").warning(
                "Members of %s run one by one, since fusing them fails on %s: %s",
                config.model,
                device,
                " ".join(str(error).split())[:150],
            )
            return False
    return True


def _gains_on_cpu(module: nn.Module, count: int) -> bool:
    stack = FusibleSequential.of(module)
    if stack is None:
        return count >= _VMAP_FROM_MEMBERS and not has_convolutions(module)
    convolutions = [layer for _, layer in stack.spatial if isinstance(layer, nn.Conv2d)]
    return all(layer.out_channels <= _FUSE_UP_TO_CHANNELS for layer in convolutions)


def _takes_channels_last(module: nn.Module, builder: ModelBuilder, batch: Batch) -> bool:
    """Models that `view` a feature map fail in that layout."""
    use_channels_last(module)
    try:
        inputs = private_copy(batch.inputs, input_dtype(module), channels_last=True)
        call_model(module.eval(), inputs, builder.task).sum().backward()
    except RuntimeError:
        return False
    return True


def _fusion_obstacle(config: MemberConfig, builder: ModelBuilder, batch: Batch) -> str | None:
    """Why fused members would not train as plain ones do, found by trying both."""
    config = dataclasses.replace(config, optimizer=OptimizerSpec("sgd", lr=1e-3), compile=False)

    def trial(kind: type[LoopedMembers] | type[StackedMembers]) -> list[Tensor]:
        modules = [builder.build(config, seed, batch.inputs) for seed in (0, 1)]
        members = kind(modules, (0, 1), config, builder.task)
        seen = []
        for step in (0, 1, None):
            outputs = members.forward(dataclasses.replace(batch, step=step))
            seen.append(outputs.detach())
            if step is not None:
                outputs.sin().mean().backward()
                members.step(step, 1.0)
        return seen + [tensor for module in modules for tensor in module.state_dict().values()]

    expected = trial(LoopedMembers)
    try:
        found = trial(StackedMembers)
    except Exception as error:
        return f"it cannot be batched ({' '.join(str(error).split())[:150]})"
    for plain, fused in zip(expected, found, strict=True):
        if not torch.allclose(plain.float(), fused.float(), rtol=1e-3, atol=1e-4):
            return "batching changes its results"
    return None
