"""Refuses, before training, a model that would fail during it or after it."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from analysis.io.errors import InputError
from analysis.io.memory import machine_memory
from members import references
from members.data.base import Inputs
from members.data.batches import Batch
from members.execution.modules import LoopedMembers
from members.models.building import ModelBuilder, move, unsaved_tensors
from members.models.calling import run_module
from members.models.weights import pack, unpack
from members.randomness import seed_globals
from members.specs import MemberConfig, OptimizerSpec
from members.task import Task

_RESHAPES = ("Cat", "Select", "Slice", "Squeeze", "Unsqueeze", "View", "Reshape", "UnsafeView")


class MemoryBudget:
    """Adds up what the members take on this machine, and refuses more than it has."""

    def __init__(self) -> None:
        self._taken = 0

    def build(
        self, builder: ModelBuilder, config: MemberConfig, example: Inputs, count: int
    ) -> nn.Module:
        """Builds one member, and books the memory of `count`."""
        # With its gradient and the optimiser's state; a checkpoint copies one member's twice.
        state = (2 if config.optimizer.name == "sgd" else 3) + bool(config.optimizer.averaging)
        trained, frozen = (state + 1) * count + 2 * state, count + 2
        # Checked as each layer is made, before its memory is touched. The user's factory may
        # yet freeze it, and runs twice the first time.
        copies, seen = frozen / 2 if references.is_reference(config.model) else trained, 0

        def add(_: nn.Module, __: str, parameter: Tensor | None) -> None:
            nonlocal seen
            if parameter is not None and not nn.parameter.is_lazy(parameter):
                seen += parameter.nbytes
                self._require(seen * copies, config, count)

        try:
            with register_module_parameter_registration_hook(add):
                module = builder.build(config, 0, example)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error) and "overflow" not in str(error):
                raise
            raise InputError(f"A layer of {config.model} does not fit in memory.") from None
        size = sum(p.nbytes * (trained if p.requires_grad else frozen) for p in module.parameters())
        self._require(size, config, count)
        self._taken += size
        return module

    def _require(self, size: float, config: MemberConfig, count: int) -> None:
        if self._taken + size > machine_memory():
            raise InputError(
                f"Training {count:,} of {config.model} needs at least "
                f"{(self._taken + size) / 1e9:,.0f} GB of memory, and this machine has "
                f"{machine_memory() / 1e9:,.0f} GB. Make the model smaller (ensemble.model_args), "
                "lower ensemble.size, or train on a cluster."
            )


def check_module(
    module: nn.Module, model: str, task: Task, example: Inputs, batch_size: int
) -> None:
    """Refuses a module that has nothing to train, or returns something other than we need."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(f"The model {model} has no weights to train.")
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d)]
    if batch_size == 1 and any(layer.training for layer in norms):
        raise InputError(f"{model} has batch norm, which needs train.batch_size of 2 or more.")
    raw = run_module(module.eval(), example, task)
    ends_in_sigmoid = any(name.startswith("Sigmoid") for name in _last_steps(raw.grad_fn))
    activation = task.final_activation(raw, ends_in_sigmoid)
    if activation is not None:
        raise InputError(
            f"{model} returns probabilities. Remove its {activation} and return logits."
        )


def check_restores(config: MemberConfig, builder: ModelBuilder, batch: Batch) -> None:
    """Trains a member for one step, and refuses it unless its saved weights bring it back."""
    config = dataclasses.replace(config, optimizer=OptimizerSpec("sgd", lr=1e-6), compile=False)
    example, device = batch.inputs, batch.targets.device
    trained, restored = (move(builder.build(config, 0, example), device) for _ in range(2))
    members = LoopedMembers([trained], [1], config, builder.task)
    outputs = members.forward(dataclasses.replace(batch, step=0))
    if not outputs.requires_grad:
        raise InputError(f"The output of {config.model} depends on none of its trainable weights.")
    outputs.sin().mean().backward()
    members.step(0, 1.0)
    try:
        restored.load_state_dict(unpack(pack(trained.state_dict())))
    except (AttributeError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The state_dict of {config.model} cannot be saved and loaded again. It must hold only "
            f"dense tensors, made when the model is built: {' '.join(str(error).split())[:200]}"
        ) from None
    found = []
    for module in (trained, restored):
        seed_globals(2, device)
        with torch.no_grad():
            found.append(run_module(module.eval(), example, builder.task))
    if not torch.allclose(found[0], found[1], rtol=1e-5, atol=1e-6, equal_nan=True):
        before, after = unsaved_tensors(trained), unsaved_tensors(restored)
        lost = [n for n in before if n not in after or not torch.equal(before[n], after[n])]
        raise InputError(
            f"{config.model} would predict otherwise once saved and loaded, because "
            f"{', '.join(lost) or 'some of its state'} is not in its state_dict. "
            "Keep it there with register_buffer."
        )


def _last_steps(node: torch.autograd.graph.Node | None) -> Iterator[str]:
    """The names of the last operations that computed a tensor, rather than reshaped it."""
    if node is not None and node.name().startswith(_RESHAPES):
        for earlier, _ in node.next_functions:
            yield from _last_steps(earlier)
    elif node is not None:
        yield node.name()
