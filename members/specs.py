"""What to build and how to train it, as plain values that travel to workers."""

from dataclasses import dataclass, field
from typing import Any, Literal

TaskName = Literal["classification", "regression", "multilabel"]
TASK_NAMES = ("auto", "gaussian")
"""The built-in values of `objective.loss`, which a model stores."""
Measure = Literal["variance", "tight", "gap"]
OptimizerName = Literal["sgd", "adam", "adamw"]
Finetune = Literal["head", "lora", "full"]
TREE_LIBRARIES = ("lightgbm", "catboost")
"""Any other entry of ensemble.trees is a file."""


@dataclass(frozen=True)
class TargetForm:
    """What a data.task predicts, for code that must not import torch.

    Attributes:
        has_classes: An example has one of the names, rather than a value for each of them.
        has_probabilities: There is a probability for each name.
    """

    has_classes: bool
    has_probabilities: bool


TARGET_FORMS = {
    "classification": TargetForm(has_classes=True, has_probabilities=True),
    "regression": TargetForm(has_classes=False, has_probabilities=False),
    "multilabel": TargetForm(has_classes=False, has_probabilities=True),
}


def is_library_backbone(name: str) -> bool:
    """Whether the name is not that of a factory, though it may look like package:function."""
    return name.startswith(("timm:", "torchvision:", "hf:"))


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    blocks: int | None = None
    """How many of the last blocks get adapters; None for all."""
    targets: tuple[str, ...] | None = None
    """The last parts of the names of the layers that get them."""


@dataclass(frozen=True)
class OptimizerSpec:
    name: OptimizerName = "adam"
    lr: float = 1e-3
    momentum: float = 0.9
    l2: float = 0.0
    weight_decay: float = 0.0
    clip: float | None = None
    beta2: float = 0.999
    factors: dict[str, tuple[float, float]] = field(default_factory=dict)
    """On the learning rate and the weight decay, by a name's first part without its last digits."""
    averaging: float = 0.0
    """Above 0, members predict with a moving average over the last 1 / averaging of the steps."""


@dataclass(frozen=True)
class MemberConfig:
    """What members of one kind share."""

    model: str
    model_args: dict[str, Any] = field(default_factory=dict)
    optimizer: OptimizerSpec = field(default_factory=OptimizerSpec)
    weights: str | None = None
    fuse: bool = False
    fuse_on_gpu: bool = False
    """Fused on a GPU, whatever `fuse` says."""
    needs_gpu: bool = False
    """The model fails on the driver's CPU, so it is tried on its workers."""
    channels_last: bool = False
    compile: bool = False
    fold: int = 0
    """With cross-validation bagging, the fold that these members do not train on."""
    dtype: str = "float32"
    """torch's default dtype while the factory runs."""
    inputs: str | None = None
    """With a backbone, which `model` is then the head of: the name of what the members take."""
    finetune: Finetune = "head"
    lora: LoraConfig | None = None
    scaling: str = ""
    """Tells trained `tabular` members apart by how they scale inputs, which a stack does once."""


@dataclass(frozen=True)
class TrainedMember:
    """A member of an earlier run, by its place in that run's config, as model.json has it."""

    fold: int
    kind: int
    model_args: dict[str, Any]
    seed: int
    dtype: str
    weights: bytes


@dataclass(frozen=True)
class MemberSpec:
    index: int
    config: MemberConfig
    init_seed: int
    stream_seed: int
    trained: bytes | None = field(default=None, repr=False)
    """The weights that it starts from, if an earlier run trained it."""

    @property
    def name(self) -> str:
        if self.config.finetune != "head":
            return f"{self.config.finetune}-{self.index}"
        return f"{self.config.model.rpartition(':')[2]}-{self.index}"
