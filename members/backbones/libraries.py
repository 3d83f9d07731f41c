"""Gets a pretrained network from its library, and builds it again from a description alone."""

import difflib
import importlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from torch import nn

from analysis.io.errors import InputError
from members import references
from members.data.encoder import Stored
from members.models.building import torchvision_names
from members.models.weights import read_starting_weights, unpack

_EXTRAS = {"timm": "timm", "transformers": "transformers", "tokenizers": "transformers"}
_MOST_TOKENS = 512
# Any other attention is a package or a download of its own.
_ATTENTION = ("sdpa", "eager")


class Architecture(Stored):
    """Everything about a backbone but its weights and its tokenizer."""

    library: Literal["timm", "torchvision", "hf", "factory"]
    name: str
    config: dict[str, Any]
    """What the library builds the network from."""
    image_size: tuple[int, int] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    """Per channel, of pixels between 0 and 1."""
    pooling: Literal["mean", "first"] = "mean"
    """How the vectors of a sequence become one."""
    takes_text: bool = False


Pretrained = tuple[Architecture, nn.Module, Any]
"""With the network's tokenizer, or None."""


def require(package: str, needed_by: str) -> ModuleType:
    """Imports an optional package, or says which extra installs it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_by} needs the package {error.name}. Install it with: "
            f"pip install 'ensemblage[{_EXTRAS.get(package, package)}]'"
        ) from None


def load_pretrained(
    name: str, args: dict[str, Any], factory: Callable[..., Any] | None
) -> tuple[Architecture, nn.Module, str | None]:
    """The network, downloaded if need be, and its tokenizer as JSON."""
    args = dict(args)
    max_tokens, pooling = args.pop("max_tokens", None), args.pop("pooling", None)
    if pooling not in (None, "mean", "first"):
        raise InputError("backbone_args.pooling must be mean or first.")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 4):
        raise InputError("backbone_args.max_tokens must be a whole number of at least 4.")
    if factory is not None:
        architecture, network, tokenizer = _from_factory(name, args, factory)
    else:
        library, _, model = name.partition(":")
        loader = {"timm": _from_timm, "torchvision": _from_torchvision, "hf": _from_hf}[library]
        try:
            architecture, network, tokenizer = loader(model, args)
        except InputError:
            raise
        except Exception as error:  # Each library and its HTTP client have their own kinds.
            raise InputError(f"Cannot load the backbone {name}: {cause_of(error)}") from None
    architecture.pooling = pooling or architecture.pooling
    if tokenizer is None:
        return architecture, network, None
    architecture.takes_text = True
    positions = getattr(getattr(network, "config", None), "max_position_embeddings", _MOST_TOKENS)
    usual = min(getattr(tokenizer, "model_max_length", _MOST_TOKENS), positions, _MOST_TOKENS)
    backend: Any = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise InputError(f"The tokenizer of {name} is not one of the package tokenizers.")
    tokenizer = backend.from_str(backend.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens or usual)
    return architecture, network, tokenizer.to_str()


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
    transformers = require("transformers", f"The backbone hf:{name}")
    attention = config.pop("attention")
    if attention not in _ATTENTION:
        raise InputError(f"The attention of hf:{name} must be sdpa or eager, not {attention!r}.")
    network = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(**config),
        attn_implementation=attention,
        trust_remote_code=False,
        dtype=torch.float32,
    )
    return _encoder_of(network)


def cause_of(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _from_timm(name: str, args: dict[str, Any]) -> Pretrained:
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
    return architecture, network, None


def _from_torchvision(name: str, args: dict[str, Any]) -> Pretrained:
    import torchvision

    if name not in torchvision_names():
        raise _unknown("torchvision", name, torchvision_names())
    wanted, known = args.pop("weights", "DEFAULT"), torchvision.models.get_model_weights(name)
    weights = known.__members__.get(wanted)
    network = _torchvision_features(name, weights=weights, **args)
    if wanted is not None and weights is None:
        state = unpack(read_starting_weights(Path(wanted).expanduser()))
        if missing := network.load_state_dict(state, strict=False).missing_keys:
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
    return architecture, network, None


def _torchvision_features(name: str, **arguments: Any) -> nn.Module:
    """The classifier without its last linear layer."""
    import torchvision

    if name in ("googlenet", "inception_v3"):
        arguments["init_weights"] = False
    network: nn.Module = torchvision.models.get_model(name, **arguments)
    linear = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if linear:
        network.set_submodule(linear[-1], nn.Identity())
    return network


def _from_hf(name: str, args: dict[str, Any]) -> Pretrained:
    transformers = require("transformers", f"The backbone hf:{name}")
    if "trust_remote_code" in args:
        raise InputError(
            "Code from a hub is never run. Load such a model in a factory of your own."
        )
    place = {"revision": args.pop("revision", "main"), "trust_remote_code": False}
    # Without a network, asking the hub about each file would take minutes of retries.
    place["local_files_only"] = _is_cached(name, place["revision"])
    with _quiet(transformers):
        network = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **place, **args)
    config = json.loads(network.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    config["attention"] = "sdpa" if network.config._attn_implementation == "sdpa" else "eager"
    architecture = Architecture(
        library="hf", name=Path(name).name if Path(name).exists() else name, config=config
    )
    if network.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **place)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"hf:{name} has no tokenizer files.")
        return architecture, _encoder_of(network), tokenizer
    if network.main_input_name != "pixel_values":
        raise InputError(f"hf:{name} takes {network.main_input_name}, neither text nor images.")
    processor = transformers.AutoImageProcessor.from_pretrained(name, **place).to_dict()
    size = processor["crop_size" if processor.get("do_center_crop") else "size"]
    height, width = (size.get(side) or size["shortest_edge"] for side in ("height", "width"))
    architecture.image_size = height, width
    architecture.mean, architecture.std = [0.0] * 3, [1.0] * 3
    if processor.get("do_normalize"):
        architecture.mean, architecture.std = (
            list(processor[k]) for k in ("image_mean", "image_std")
        )
    if any(path.endswith("cls_token") for path, _ in network.named_parameters()):
        architecture.pooling = "first"
    return architecture, network, None


def _is_cached(name: str, revision: str) -> bool:
    """Whether the hub's cache has the model's weights, and its tokenizer or image settings."""
    from huggingface_hub import try_to_load_from_cache

    def has(file: str) -> bool:
        return isinstance(try_to_load_from_cache(name, file, revision=revision), str)

    if name.startswith(("/", ".", "~")) or not (has("config.json") and has("model.safetensors")):
        return False
    has_tokenizer = has("tokenizer.json") and has("tokenizer_config.json")
    return has_tokenizer or has("preprocessor_config.json")


def _encoder_of(network: Any) -> Any:
    network = network.get_encoder() if network.config.is_encoder_decoder else network
    network.config.use_cache = False
    return network


@contextmanager
def _quiet(transformers: ModuleType) -> Iterator[None]:
    """Hides the progress bar of loading weights, which would appear even under quiet=True."""
    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers.logging.enable_progress_bar()


def _from_factory(name: str, args: dict[str, Any], factory: Callable[..., Any]) -> Pretrained:
    network = _call_factory(name, args, factory)
    size, mean, std = (getattr(network, key, None) for key in ("image_size", "mean", "std"))
    architecture = Architecture(library="factory", name=references.absolute(name), config=args)
    if isinstance(size, int | tuple | list):
        architecture.image_size = (size, size) if isinstance(size, int) else (size[0], size[1])
    if isinstance(mean, tuple | list) and isinstance(std, tuple | list):
        architecture.mean, architecture.std = list(mean), list(std)
    return architecture, network, getattr(network, "tokenizer", None)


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
