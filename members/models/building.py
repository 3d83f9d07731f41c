"""Turns a model's name into a member's own module."""

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from analysis.io.errors import InputError
from members import references
from members.data.base import Inputs
from members.data.batches import map_inputs
from members.models.builtin import BUILT_IN, is_one_tensor
from members.models.calling import run_module
from members.models.tabular import Sample, TabularMember
from members.models.weights import start_from, unpack
from members.randomness import CPU, preserved_globals, seed_globals
from members.specs import MemberConfig, MemberSpec
from members.task import Task

Factory = Callable[..., nn.Module]


def find_factory(model: str) -> Factory:
    if model in BUILT_IN:
        return BUILT_IN[model]
    if references.is_reference(model):
        return references.resolve(model)
    known = torchvision_names()
    if model in known:
        return functools.partial(_torchvision_model, model)
    nearest = difflib.get_close_matches(model, [*BUILT_IN, *known], n=1)
    raise InputError(
        f"Unknown model '{model}'. "
        + (f"Did you mean '{nearest[0]}'? " if nearest else "")
        + f"Use {', '.join(BUILT_IN)}, a torchvision classifier, or file.py:factory."
    )


def torchvision_names() -> list[str]:
    import torchvision

    names: list[str] = torchvision.models.list_models(module=torchvision.models)
    return names


def build_model(
    model: str, factory: Factory, model_args: Mapping[str, Any], task: Task, input_shape: Any = None
) -> nn.Module:
    """Calls the factory with `model_args`, and those properties of the data that it names."""
    signature, info = inspect.signature(factory), task.info
    info = info if input_shape is None else replace(info, input_shape=input_shape)
    offered = {"input_shape": info.input_shape, "outputs": task.width}
    offered |= dict.fromkeys(("num_classes", "num_outputs", "out_features"), task.width)
    if is_one_tensor(info.input_shape) and len(info.input_shape) == 1:
        offered["in_features"] = info.input_shape[0]
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    arguments = copy.deepcopy(arguments | dict(model_args))
    try:
        signature.bind(**arguments)
    except TypeError as error:
        own = [name for name in signature.parameters if name not in offered]
        raise InputError(
            f"The model {model} cannot be built: {error}. It is given input_shape and outputs if "
            f"it names them; the rest ({', '.join(own) or 'nothing'}) comes from model_args."
        ) from None
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model} returned a {type(module).__name__}, not a torch.nn.Module.")
    return module


class Backbones(Protocol):
    """In a run that has them, a member's model is only its head."""

    def head_shape(self, config: MemberConfig) -> Any: ...

    def complete(self, head: nn.Module, config: MemberConfig) -> nn.Module: ...


@dataclass
class ModelBuilder:
    """All it takes to build any member, on a machine that has none of the user's files."""

    task: Task
    factories: Mapping[str, Factory]
    starting_weights: Mapping[str, bytes] = field(default_factory=dict)
    samples: Sequence[Sample] = ()
    """For `tabular` members that are yet to be trained, by fold."""
    backbones: Backbones | None = None
    _reuses_tensors: dict[str, bool] = field(default_factory=dict)

    def build(self, config: MemberConfig, seed: int, example: Inputs | None = None) -> nn.Module:
        """A member in training mode, on the CPU, so that its weights do not depend on the device.

        The seed also decides any random tensor that the model keeps outside its `state_dict`.
        """
        with preserved_globals(CPU), _default_dtype(config.dtype), torch.inference_mode(False):
            seed_globals(seed, CPU)
            module = self._own_module(config)
            if self.backbones is not None:
                module = self.backbones.complete(module, config)
            module = move(module, CPU)
            frozen = _frozen_parts(module)
            if example is not None and any(map(nn.parameter.is_lazy, module.parameters())):
                with torch.no_grad():
                    run_module(module.eval(), map_inputs(Tensor.cpu, example), self.task)
            if isinstance(module, TabularMember) and self.samples:
                module.adapt(self.samples[config.fold])
            if config.weights is not None:
                start_from(module, self.starting_weights[config.weights], config.weights)
        module.train()
        for part in frozen:
            part.training = False
        return module

    def build_member(self, spec: MemberSpec, example: Inputs) -> nn.Module:
        """As `build`, with the weights that an earlier run left it."""
        module = self.build(spec.config, spec.init_seed, example)
        try:
            if spec.trained is not None:
                module.load_state_dict(unpack(spec.trained))
        except RuntimeError as error:
            raise InputError(
                f"The weights of the earlier run (--from) do not fit {spec.name}. Leave its model, "
                f"model_args and finetune as they were: {' '.join(str(error).split())[:200]}"
            ) from None
        return module

    def _own_module(self, config: MemberConfig) -> nn.Module:
        """Copied if the factory wraps tensors that it did not make, such as a global backbone."""
        factory, kind = self.factories[config.model], repr((config.model, config.model_args))
        shape = None if self.backbones is None else self.backbones.head_shape(config)
        module = build_model(config.model, factory, config.model_args, self.task, shape)
        if not references.is_reference(config.model):
            return module
        if kind not in self._reuses_tensors:
            with preserved_globals(CPU):
                other = build_model(config.model, factory, config.model_args, self.task, shape)
            self._reuses_tensors[kind] = bool(_memory_of(module) & _memory_of(other))
        if not self._reuses_tensors[kind]:
            return module
        try:
            return copy.deepcopy(module)
        except Exception as error:  # Each of the user's attributes may raise its own kind.
            raise InputError(
                f"The members of {config.model} would share weights, and cannot be copied "
                f"({error}). Build every part inside the factory."
            ) from None


def unsaved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The tensors and arrays that the module holds outside its `state_dict`."""
    saved = module.state_dict()
    found = {name: tensor for name, tensor in module.named_buffers() if name not in saved}
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            if isinstance(value, Tensor) or is_array:
                tensor = torch.from_numpy(value.copy()) if is_array else value
                found[f"{prefix}.{name}".lstrip(".")] = tensor
    return found


def move(module: nn.Module, device: torch.device) -> nn.Module:
    """As `module.to`, which leaves tensors that are plain attributes behind."""
    for part in module.modules():
        for name, value in vars(part).items():
            if isinstance(value, Tensor):
                vars(part)[name] = value.to(device)
    return module.to(device)


def _frozen_parts(module: nn.Module) -> list[nn.Module]:
    """The submodules that the factory put in evaluation mode on purpose.

    Pretrained models often arrive wholly in that mode, and only their frozen parts stay in it.
    """
    found = []
    for part in module.modules():
        trainable = [p.requires_grad for p in part.parameters()]
        if not part.training and not any(trainable) and (trainable or module.training):
            found += [inner for inner in part.modules() if not inner.training]
    return found


def _memory_of(module: nn.Module) -> set[int]:
    tensors = [*module.parameters(), *module.buffers()]
    dense = [t for t in tensors if not nn.parameter.is_lazy(t) and t.layout == torch.strided]
    return {*map(id, tensors), *(t.untyped_storage().data_ptr() for t in dense)} - {0}


@contextmanager
def _default_dtype(name: str) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, name))
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def use_channels_last(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)


def has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.conv._ConvNd) for layer in module.modules())


def _torchvision_model(name: str, input_shape: Any, outputs: int, **arguments: Any) -> nn.Module:
    import torchvision

    if not is_one_tensor(input_shape) or len(input_shape) != 3 or input_shape[0] not in (1, 3):
        raise InputError(f"{name} needs grey or RGB images, but examples have shape {input_shape}.")
    if arguments.get("weights") or arguments.get("pretrained"):
        raise InputError(
            f"To start {name} from trained weights, download them and set ensemble.weights=FILE."
        )
    if name in ("googlenet", "inception_v3"):
        arguments = {"aux_logits": False, "init_weights": True} | arguments
    if name.startswith("vit_"):
        arguments = {"image_size": input_shape[1]} | arguments
    module: nn.Module = torchvision.models.get_model(name, num_classes=outputs, **arguments)
    if input_shape[0] == 1:
        module.register_forward_pre_hook(_grey_to_rgb)
    return module


def _grey_to_rgb(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([inputs[0]] * 3, dim=1)
