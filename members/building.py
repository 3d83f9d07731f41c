"""Turns a model's name into a module, and calls it the same way everywhere."""

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from members import references
from members.data.base import DataInfo, Inputs
from members.errors import InputError
from members.models import BUILT_IN, is_one_tensor

Factory = Callable[..., nn.Module]


def default_model(info: DataInfo) -> str:
    shape = info.input_shape
    is_image = is_one_tensor(shape) and len(shape) == 3 and min(shape[1:]) >= 16
    return "lenet5" if is_image else "mlp"


def find_factory(model: str) -> Factory:
    if model in BUILT_IN:
        return BUILT_IN[model]
    if references.is_reference(model):
        return references.resolve(model)
    import torchvision

    known = torchvision.models.list_models(module=torchvision.models)
    if model in known:
        return functools.partial(_torchvision_model, model)
    nearest = difflib.get_close_matches(model, [*BUILT_IN, *known], n=1)
    raise InputError(
        f"Unknown model '{model}'. "
        + (f"Did you mean '{nearest[0]}'? " if nearest else "")
        + f"Use {', '.join(BUILT_IN)}, a torchvision classifier, or file.py:factory."
    )


def build_model(
    model: str, factory: Factory, model_args: Mapping[str, Any], info: DataInfo
) -> nn.Module:
    """Calls the factory with `model_args`, and those facts about the data that it names."""
    signature = inspect.signature(factory)
    offered = {"input_shape": info.input_shape, "outputs": info.outputs}
    offered |= dict.fromkeys(("num_classes", "num_outputs", "out_features"), info.outputs)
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


def call_model(model: Callable[..., Any], inputs: Inputs, width: int) -> Tensor:
    """[n, width] logits or predictions."""
    if isinstance(inputs, Tensor):
        raw = model(inputs)
    else:
        raw = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    raw = getattr(raw, "logits", raw)
    if not isinstance(raw, Tensor):
        raise InputError(f"The model returned a {type(raw).__name__}, not a tensor.")
    if raw.ndim == 1:
        raw = raw[:, None]
    if raw.ndim != 2 or raw.shape[1] != width:
        raise InputError(
            f"The model returned shape {list(raw.shape)}, but the data needs [batch, {width}]: "
            "one logit per class, or one value per target."
        )
    return raw


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, dict):
        return {name: function(part) for name, part in inputs.items()}
    return tuple(function(part) for part in inputs)


def private_copy(inputs: Inputs, channels_last: bool = False) -> Inputs:
    """A batch that a model may change in place, or `view`, without harm to the other members."""

    def copy_part(part: Tensor) -> Tensor:
        last = channels_last and part.ndim == 4
        return part.clone(memory_format=torch.channels_last if last else torch.contiguous_format)

    return map_inputs(copy_part, inputs)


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
