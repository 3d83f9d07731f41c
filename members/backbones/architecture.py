"""The description of a backbone, and what the loaders of all libraries share."""

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NamedTuple

from torch import nn

from analysis.io.errors import InputError
from members.backbones.pooling import Pooling
from members.data.encoder import Stored

_EXTRAS = {"timm": "timm", "transformers": "transformers", "tokenizers": "transformers"}


class Architecture(Stored):
    """Everything about a backbone but its weights and its tokenizer."""

    library: Literal["timm", "torchvision", "hf", "factory"]
    name: str
    config: dict[str, Any]
    """What the library builds the network from."""
    image_size: tuple[int, int] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    """Of red, green and blue pixels between 0 and 1."""
    pooling: Pooling | list[Pooling] = "mean"
    """How the vectors of a sequence become one. The results of several are joined."""
    takes_text: bool = False
    bgr: bool = False
    """Whether it takes the blue channel first."""
    tower: Literal["vision_model", "text_model"] | None = None
    """The part in use, of a model of both images and text."""

    def identity(self) -> dict[str, Any]:
        """What its key is a hash of. Fields that earlier versions lacked count only if set."""
        ignored = {key for key in ("bgr", "tower") if not getattr(self, key)}
        if self.library == "factory":
            ignored.add("name")
        about = self.model_dump(mode="json", exclude=ignored)
        about["config"].pop("transformers_version", None)
        return about


class Purpose(NamedTuple):
    """What a backbone is loaded for."""

    text: bool = False
    """Decides the part of a model that takes both images and text."""
    released: bool = False
    """To go on from a run that gave backbones no more than their size and normalisation."""


@dataclass
class Pretrained:
    architecture: Architecture
    network: nn.Module
    tokenizer: Any = None
    max_tokens: int | None = None
    """As its authors declare it apart from the tokenizer."""
    warnings: list[str] = field(default_factory=list)


def require(package: str, needed_by: str) -> ModuleType:
    """Imports an optional package, or says which extra installs it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_by} needs the package {error.name}. Install it with: "
            f"pip install 'ensemblage[{_EXTRAS.get(package, package)}]'"
        ) from None


def cause_of(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
