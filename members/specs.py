"""What to build and how to train it, as plain values that travel to workers."""

from dataclasses import dataclass, field
from typing import Any, Literal

Measure = Literal["variance", "tight", "gap"]
OptimizerName = Literal["sgd", "adam", "adamw"]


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
    """On the learning rate and the weight decay, by a parameter's name without its last digits."""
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
    channels_last: bool = False
    compile: bool = False
    fold: int = 0
    """With cross-validation bagging, the fold that these members do not train on."""
    dtype: str = "float32"
    """torch's default dtype while the factory runs."""


@dataclass(frozen=True)
class MemberSpec:
    index: int
    config: MemberConfig
    init_seed: int
    stream_seed: int

    @property
    def name(self) -> str:
        return f"{self.config.model.rpartition(':')[2]}-{self.index}"
