"""Gets a pretrained network from its library, and builds it again from a description alone."""

import difflib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from torch import nn

from analysis.io.errors import InputError
from members import references
from members.backbones import hugging_face
from members.backbones.architecture import Architecture, Pretrained, Purpose, cause_of, require
from members.backbones.pooling import Pooling
from members.backbones.tokens import stored_tokenizer
from members.models.building import torchvision_names
from members.models.weights import read_starting_weights, unpack

# Their published weights expect `transform_input`, and may come with auxiliary classifiers.
_INCEPTIONS = ("googlenet", "inception_v3")


def load_pretrained(
    name: str, args: dict[str, Any], factory: Callable[..., Any] | None, purpose: Purpose
) -> Pretrained:
    """The network, downloaded if need be, with its tokenizer as JSON."""
    args = dict(args)
    max_tokens, pooling = args.pop("max_tokens", None), args.pop("pooling", None)
    if pooling not in (None, *get_args(Pooling)):
        raise InputError(f"backbone_args.pooling must be one of {', '.join(get_args(Pooling))}.")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 4):
        raise InputError("backbone_args.max_tokens must be a whole number of at least 4.")
    if factory is not None:
        found = _from_factory(name, args, factory)
    else:
        library, _, model = name.partition(":")
        loaders = {
            "timm": _from_timm,
            "torchvision": _from_torchvision,
            "hf": hugging_face.from_hugging_face,
        }
        try:
            found = loaders[library](model, args, purpose)
        except InputError:
            raise
        except Exception as error:  # Each library and its HTTP client have their own kinds.
            raise InputError(f"Cannot load the backbone {name}: {cause_of(error)}") from None
    found.architecture.pooling = pooling or found.architecture.pooling
    if found.tokenizer is not None:
        found.architecture.takes_text = True
        found.tokenizer = stored_tokenizer(found, max_tokens, purpose.released)
    return found


def build_untrained(architecture: Architecture, factory: Callable[..., Any] | None) -> nn.Module:
    """The network with random weights. Only a factory runs code that is not its library's."""
    name, config = architecture.name, dict(architecture.config)
    if factory is not None:
        offline = (
            {"pretrained": False} if "pretrained" in inspect.signature(factory).parameters else {}
        )
        return _call_factory(name, config | offline, factory)
    if architecture.library == "timm":
        timm = require("timm", f"The backbone timm:{name}")
        if not timm.is_model(name) or ":" in name:
            raise InputError(f"This version of timm has no model {name!r}.")
        network: nn.Module = timm.models.model_entrypoint(name)(pretrained=False, **config)
        return network
    if architecture.library == "torchvision":
        return _torchvision_features(name, weights=None, **config)
    return hugging_face.build_untrained(architecture)


def _from_timm(name: str, args: dict[str, Any], purpose: Purpose) -> Pretrained:
    timm = require("timm", f"The backbone timm:{name}")
    if ":" not in name and not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    network = timm.create_model(name, **{"pretrained": True} | args | {"num_classes": 0})
    about = network.pretrained_cfg
    size = timm.models.get_model_input_config(network)["input_size"][1:]
    kept = {key: about[key] for key in ("input_size", "fixed_input_size") if key in about}
    architecture = Architecture(
        library="timm",
        name=about["architecture"],
        config=timm.models.get_model_args(network) | {"pretrained_cfg": kept},
        image_size=size,
        mean=about["mean"],
        std=about["std"],
    )
    return Pretrained(architecture, network)


def _from_torchvision(name: str, args: dict[str, Any], purpose: Purpose) -> Pretrained:
    import torchvision

    if name not in torchvision_names():
        raise _unknown("torchvision", name, torchvision_names())
    wanted, known = args.pop("weights", "DEFAULT"), torchvision.models.get_model_weights(name)
    weights = known.__members__.get(wanted)
    is_file = wanted is not None and weights is None
    state = unpack(read_starting_weights(Path(wanted).expanduser())) if is_file else {}
    if is_file and name in _INCEPTIONS and not purpose.released:
        has_auxiliary = any(key.lower().startswith("aux") for key in state)
        args = {"transform_input": True, "aux_logits": has_auxiliary} | args
    network = _torchvision_features(name, weights=weights, **args)
    missing = network.load_state_dict(state, strict=False).missing_keys if is_file else []
    if missing:
        raise InputError(f"{wanted} does not fit {name}: '{missing[0]}' is missing.")
    # Pretrained weights set these.
    args |= {
        k: getattr(network, k)
        for k in ("transform_input", "aux_logits", "image_size")
        if hasattr(network, k)
    }
    transforms = (weights or known.DEFAULT).transforms()
    side = args.get("image_size", transforms.crop_size[0])
    architecture = Architecture(
        library="torchvision",
        name=name,
        config=args,
        image_size=(side, side),
        mean=transforms.mean,
        std=transforms.std,
    )
    return Pretrained(architecture, network)


def _torchvision_features(name: str, **arguments: Any) -> nn.Module:
    """The classifier without its last linear layer."""
    import torchvision

    if name in _INCEPTIONS:
        arguments["init_weights"] = False
    network: nn.Module = torchvision.models.get_model(name, **arguments)
    linear = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if linear:
        network.set_submodule(linear[-1], nn.Identity())
    return network


def _from_factory(name: str, args: dict[str, Any], factory: Callable[..., Any]) -> Pretrained:
    network = _call_factory(name, args, factory)
    size, mean, std = (getattr(network, key, None) for key in ("image_size", "mean", "std"))
    architecture = Architecture(library="factory", name=references.absolute(name), config=args)
    if isinstance(size, int | tuple | list):
        architecture.image_size = (size, size) if isinstance(size, int) else (size[0], size[1])
    if isinstance(mean, tuple | list) and isinstance(std, tuple | list):
        architecture.mean, architecture.std = list(mean), list(std)
    return Pretrained(architecture, network, getattr(network, "tokenizer", None))


def _call_factory(name: str, args: dict[str, Any], factory: Callable[..., Any]) -> nn.Module:
    try:
        inspect.signature(factory).bind(**args)
    except TypeError as error:
        raise InputError(f"backbone_args do not fit {name}: {error}.") from None
    network = factory(**args)
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} returned a {type(network).__name__}, not a torch.nn.Module.")
    return network


def _unknown(library: str, name: str, known: list[str]) -> InputError:
    nearest = difflib.get_close_matches(name.partition(".")[0], known, n=1)
    hint = f" Did you mean {library}:{nearest[0]}?" if nearest else ""
    return InputError(f"{library} has no model '{name}'.{hint}")
