"""The one schema of every config key. Imports no torch, so a config error answers at once."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from members import references
from members.data.settings import TEXT_BACKBONE, DataSettings
from members.settings import Section
from members.specs import (
    TASK_NAMES,
    TREE_LIBRARIES,
    Finetune,
    Measure,
    OptimizerName,
    is_library_backbone,
)
from orchestrator.config.sweep import SweepSettings

MAX_MEMBERS = 1024
AUTO_FOLDS, AUTO_SIZE = 5, 2
# Setting one of these tunes the optimiser for `mlp`, which `auto` therefore goes on meaning.
_OPTIMIZER_KEYS = {
    "train": {"optimizer", "lr", "momentum", "weight_decay", "clip"}
    | {"schedule", "warmup_epochs", "milestones", "decay"},
    "objective": {"l2"},
}
_LEFT_TO_THE_MODEL = {
    "train": _OPTIMIZER_KEYS["train"] | {"epochs", "batch_size", "patience"},
    "objective": _OPTIMIZER_KEYS["objective"],
}
Fuse = Literal["auto"] | bool
Fraction = Annotated[float, Field(gt=0, lt=1)]


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


def _section(kind: Callable[[], Section]) -> Any:
    return Field(default_factory=kind)


LORA_KEYS = ("lora_rank", "lora_blocks", "lora_targets")
_BACKBONE_KEYS = ("backbone", "backbone_args", "finetune", *LORA_KEYS)


def _check_backbone(section: "MemberSettings") -> None:
    name = section.backbone
    given = [key for key in _BACKBONE_KEYS if key in section.model_dump(exclude_defaults=True)]
    if name is None and given:
        raise ValueError(f"{given[0]} needs ensemble.backbone.")
    if name is not None and not (is_library_backbone(name) or references.is_reference(name)):
        raise ValueError(
            f"The backbone '{name}' must say where it comes from: timm:NAME, torchvision:NAME, "
            "hf:NAME or file.py:factory."
        )


def _absolute_backbone(name: str) -> str:
    if not is_library_backbone(name):
        return references.absolute(name)
    prefix = "timm:local-dir:" if name.startswith("timm:") else "hf:"
    folder = Path(name.removeprefix(prefix)).expanduser()
    return f"{prefix}{folder.resolve()}" if name.startswith(prefix) and folder.is_dir() else name


class MemberSettings(Section):
    model: str = _key("auto", "As `ensemble.model`.")
    model_args: dict[str, JsonValue] = _key({}, "As `ensemble.model_args`.")
    count: int = _key(1, "Members of this kind.", ge=1, le=MAX_MEMBERS)
    weights: str | None = _key(None, "As `ensemble.weights`.")
    backbone: str | None = _key(None, "As `ensemble.backbone`.")
    backbone_args: dict[str, JsonValue] = _key({}, "As `ensemble.backbone_args`.")
    finetune: Finetune = _key("head", "As `ensemble.finetune`.")
    lora_rank: int = _key(8, "As `ensemble.lora_rank`.", ge=1, le=1024)
    lora_blocks: int | None = _key(None, "As `ensemble.lora_blocks`.", ge=1)
    lora_targets: list[str] | None = _key(None, "As `ensemble.lora_targets`.", min_length=1)
    fuse: Fuse | None = _key(None, "Replaces `ensemble.fuse`.")
    optimizer: OptimizerName | None = _key(None, "Replaces `train.optimizer`.")
    lr: float | None = _key(None, "Replaces `train.lr`.", gt=0)
    momentum: float | None = _key(None, "Replaces `train.momentum`.", ge=0, lt=1)
    weight_decay: float | None = _key(None, "Replaces `train.weight_decay`.", ge=0)
    l2: float | None = _key(None, "Replaces `objective.l2`.", ge=0)

    @property
    def factory(self) -> str | None:
        """The backbone, if the user's own code builds it."""
        return None if is_library_backbone(self.backbone or "") else self.backbone


class EnsembleSettings(Section):
    size: int = _key(4, "Number of members.", ge=1, le=MAX_MEMBERS)
    model: str = _key(
        "auto",
        "`tabular`, `mlp`, `lenet5`, `lenet5_wide`, `resnet20`, a torchvision classifier, "
        "`file.py:factory` or `package.module:factory`. `auto` is `lenet5` for images and "
        "[`tabular`](tables.md) for tables, otherwise `mlp`.",
    )
    model_args: dict[str, JsonValue] = _key({}, "Keyword arguments of the model.")
    weights: str | None = _key(None, "File of starting weights: safetensors or a state dict.")
    backbone: str | None = _key(
        None,
        "A pretrained network for [images](images.md) or [text](text.md), of which `model` is then "
        "the head: `timm:NAME`, `torchvision:NAME`, `hf:NAME` or `file.py:factory`.",
    )
    backbone_args: dict[str, JsonValue] = _key({}, "Keyword arguments of the backbone.")
    finetune: Finetune = _key(
        "head", "What each member trains: a `head`, also `lora` adapters, or a `full` copy."
    )
    lora_rank: int = _key(8, "The rank of the adapters.", ge=1, le=1024)
    lora_blocks: int | None = _key(None, "Adapt only so many of the last blocks.", ge=1)
    lora_targets: list[str] | None = _key(
        None,
        "The layers to adapt, such as `[query, value]`. Unset: peft's choice, else all.",
        min_length=1,
    )
    members: list[MemberSettings] = _key(
        [], "A mixed ensemble, in place of the keys above.", max_length=MAX_MEMBERS
    )
    trees: list[Annotated[str, Field(min_length=1)]] = _key(
        [],
        "For tables: [boosted members](tables.md#trees) beside the networks. Each is `lightgbm`, "
        "`catboost`, or a model file of either.",
        max_length=32,
    )
    start_from: str | None = _key(
        None,
        "The run whose members and preprocessing to [start from](training.md#starting-from-a-run). "
        "`train --from` sets it.",
        min_length=1,
    )
    init: Literal["different", "identical"] = _key(
        "different", "Whether members of one kind start from the same weights."
    )
    fuse: Fuse = _key("auto", "Run members of one kind as one batched computation.")
    folds: Annotated[int, Field(ge=2, le=100)] | Literal["auto"] | None = _key(
        None,
        "Cross-validation bagging: `size` members for each of so many [folds](tables.md#folds). "
        "`auto` gives a small table 5, and then an unset `size` is 2.",
    )

    @property
    def fold_count(self) -> int:
        """1 without folds, and for `auto` until the data decides."""
        return self.folds if isinstance(self.folds, int) else 1

    @property
    def total(self) -> int:
        """The members of all folds."""
        return self.size * self.fold_count

    @property
    def tree_files(self) -> list[str]:
        return [each for each in self.trees if each not in TREE_LIBRARIES]

    @field_validator("trees", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        listed = [value] if isinstance(value, str | os.PathLike) else value or []
        if not isinstance(listed, list | tuple):
            return listed
        return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed]

    @model_validator(mode="after")
    def _count_members(self) -> Self:
        if self.members and set(_BACKBONE_KEYS) & set(self.model_dump(exclude_defaults=True)):
            raise ValueError("With ensemble.members, set the backbone and its keys per entry.")
        for kind in self.kinds():
            _check_backbone(kind)
        if not self.members:
            return self
        total = sum(kind.count for kind in self.members)
        if total > MAX_MEMBERS:
            raise ValueError(f"ensemble.members adds up to {total}; the limit is {MAX_MEMBERS}.")
        if "size" in self.model_fields_set and self.size != total:
            raise ValueError(
                f"ensemble.size={self.size}, but ensemble.members adds up to {total}. "
                "Leave ensemble.size out."
            )
        if self.model != "auto" or self.model_args or self.weights:
            raise ValueError("With ensemble.members, set model, model_args and weights per entry.")
        self.size = total
        return self

    def kinds(self) -> list[MemberSettings]:
        alike = self.model_dump(include={"model", "model_args", "weights", *_BACKBONE_KEYS})
        return self.members or [MemberSettings(count=self.size, **alike)]


class ObjectiveSettings(Section):
    diversity: float = _key(
        0.5,
        "Weight of the diversity term: 0 trains members alone, 1 is the paper's P2B. With your own "
        "loss the default is 0.",
        le=1,
    )
    loss: str = _key(
        "auto",
        "`auto` is cross-entropy or squared error, and `gaussian` also predicts a variance. Or "
        "[your own](training.md#your-own-loss-and-diversity): `file.py:function`.",
    )
    measure: str = _key(
        "tight",
        "The diversity term for cross-entropy and `gaussian`: `variance`, `tight` or `gap`. Or "
        "your own, for any loss: `file.py:function`.",
    )
    unlabelled_diversity: float | None = _key(
        None,
        "Weight of the diversity on `data.unlabelled`. Unset: 0.2 if there is such data.",
        ge=0,
    )
    l2: float = _key(5e-4, "Adds l2/2 times each member's squared weights to its loss.", ge=0)
    class_weights: Literal["balanced"] | dict[Any, Annotated[float, Field(gt=0)]] | None = _key(
        None, "`balanced`, or a weight by label (others get 1). Scales loss and diversity alike."
    )
    label_smoothing: float = _key(
        0.0, "Fraction of each label spread over all classes.", ge=0, lt=1
    )

    @field_validator("loss", "measure")
    @classmethod
    def _known_or_own(cls, value: str, info: ValidationInfo) -> str:
        known = TASK_NAMES if info.field_name == "loss" else get_args(Measure)
        if value not in known and not references.is_reference(value):
            raise ValueError(f"should be {', '.join(map(repr, known))} or file.py:function")
        return value

    @property
    def task_name(self) -> str:
        """The built-in loss that says what the outputs are."""
        return self.loss if self.loss in TASK_NAMES else "auto"

    def own_functions(self) -> dict[str, str]:
        """The keys that name the user's code, and their values."""
        values = {"loss": self.loss, "measure": self.measure}
        return {key: value for key, value in values.items() if references.is_reference(value)}

    @model_validator(mode="after")
    def _keep_the_bound(self) -> Self:
        if self.label_smoothing and "loss" in self.own_functions():
            raise ValueError("With your own objective.loss, smooth the labels in that function.")
        if self.diversity > 1 - self.label_smoothing + 1e-12:
            raise ValueError(
                f"objective.diversity={self.diversity} with label_smoothing="
                f"{self.label_smoothing} subtracts more than the true label's loss holds, so the "
                f"objective bounds nothing. Keep diversity at most {1 - self.label_smoothing:g}."
            )
        return self


class TrainSettings(Section):
    epochs: int = _key(40, "Passes over the training data.", ge=1)
    batch_size: int = _key(
        128, "Examples per step; a last batch of one joins the one before.", ge=1
    )
    optimizer: OptimizerName = _key("adam", "`sgd` uses Nesterov momentum.")
    lr: float = _key(5e-3, "Learning rate of each member, whatever their number.", gt=0)
    momentum: float = _key(0.9, "SGD's momentum, or Adam's first beta.", ge=0, lt=1)
    weight_decay: float = _key(0.0, "Decoupled weight decay, for `adamw` only.", ge=0)
    schedule: Literal["cosine", "linear", "step", "constant"] = _key(
        "cosine", "How the rate decays."
    )
    warmup_epochs: float = _key(0.0, "Epochs of linear warm-up.", ge=0)
    milestones: list[Fraction] = _key(
        [0.3, 0.6, 0.8], "For `step`: the fractions of training at which the rate drops."
    )
    decay: float = _key(0.2, "For `step`: the factor of each drop.", gt=0, le=1)
    clip: float | None = _key(None, "Largest gradient norm of each member.", gt=0)
    patience: int | None = _key(
        None,
        "Stop after this many epochs without a lower ensemble validation loss, and keep the best.",
        ge=1,
    )
    time_limit: float | None = _key(
        None,
        "Seconds for the whole command, or for each trial of a sweep. The schedule is "
        "[fitted into them](training.md#time).",
        gt=0,
    )
    refit: bool = _key(
        False,
        "Train the final model again on all rows. It then has [no certificate](training.md#time).",
    )
    min_gain: float | None = _key(
        None,
        "For `patience`: the fraction by which the loss must fall to count. Unset: 0, or 0.001 "
        "with the patience of `tabular`.",
        ge=0,
        lt=1,
    )
    precision: Literal["float32", "tf32", "bfloat16"] = _key(
        "float32",
        "`tf32` rounds the inputs of a GPU's matrix products. `bfloat16` is mixed precision; "
        "scores and predictions stay float32.",
    )
    cudnn_benchmark: bool = _key(
        False, "Let cuDNN time its kernels and take the fastest. Runs then repeat less exactly."
    )
    compile: bool = _key(False, "Train through `torch.compile`, which needs a C++ compiler.")
    baselines: bool = _key(
        True, "For tables: compare with a constant, a linear model and gradient boosting."
    )
    analysed_rows: int | None = _key(
        None,
        "At most so many training examples get stored predictions, which the analysis reads. "
        "Unset: all, or 50,000 from disk.",
        ge=100,
    )


class ClusterSettings(Section):
    workers: int = _key(0, "Ray workers; 0 trains in this process, without Ray.", ge=0)
    workers_per_member: int = _key(
        1, "How many of those workers split each batch of the same members.", ge=1
    )
    address: str | None = _key(
        None, "Ray head to join. Unset: the job's cluster or `RAY_ADDRESS`, else an embedded Ray."
    )
    exchange: Literal["auto", "parameter_server", "collective"] = _key(
        "auto",
        "How workers share their scores; `auto` is NCCL between whole GPUs, else the server.",
    )
    ports: list[Annotated[int, Field(ge=1, le=65535)]] | None = _key(
        None,
        "The range that the driver's node listens on, as in `20000-20010`. Unset: any free port.",
        min_length=2,
        max_length=2,
    )
    device: Literal["auto", "cpu", "cuda"] = _key("auto", "`auto` uses GPUs where there are any.")
    cpus_per_worker: float | None = _key(
        None,
        "Unset: an equal part of this machine; on a cluster 1, or its GPU's part of the node.",
        gt=0,
    )
    gpus_per_worker: float | None = _key(
        None, "Unset: 1, or an equal fraction where workers outnumber GPUs.", gt=0, le=1
    )
    wait: float = _key(0.0, "Seconds to wait for resources, as from an autoscaler.", ge=0)
    timeout: float = _key(600.0, "Seconds of silence after which a worker counts as hung.", gt=0)
    restarts: int = _key(3, "Restarts allowed without reaching a new checkpoint.", ge=0)

    @field_validator("ports", mode="before")
    @classmethod
    def _range_as_list(cls, value: Any) -> Any:
        ends = str(value).split("-") if type(value) in (int, str) else value
        return ends * 2 if isinstance(ends, list) and len(ends) == 1 else ends

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.ports and self.ports[0] > self.ports[1]:
            raise ValueError("cluster.ports must name its lowest port first.")
        if self.device == "cpu" and self.gpus_per_worker:
            raise ValueError("cluster.gpus_per_worker is set, but cluster.device=cpu.")
        if self.workers_per_member > 1 and (self.workers or 1) % self.workers_per_member:
            raise ValueError(
                f"cluster.workers={self.workers} counts all workers, so it must be a multiple of "
                f"cluster.workers_per_member={self.workers_per_member}."
            )
        return self


class CheckpointSettings(Section):
    every: float = _key(60.0, "Seconds between checkpoints.", ge=0)
    keep: int = _key(2, "Checkpoints kept.", ge=1)


class TrackingSettings(Section):
    uri: str | None = _key(
        None, "Unset: `MLFLOW_TRACKING_URI`, else `sqlite:///mlflow.db`. `none` turns it off."
    )
    experiment: str = _key(
        "ensemblage",
        "MLflow experiment. `MLFLOW_EXPERIMENT_NAME` replaces the default.",
        min_length=1,
        max_length=250,
    )

    @model_validator(mode="before")
    @classmethod
    def _experiment_from_environment(cls, given: Any) -> Any:
        """Here, so that the stored config takes it to jobs, trials and resumed runs."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        return {"experiment": name} | given if name and isinstance(given, dict) else given


class Config(Section):
    seed: int = _key(0, "Seeds initial weights, batch order, augmentation and dropout.", ge=0)
    data: DataSettings
    ensemble: EnsembleSettings = _section(EnsembleSettings)
    objective: ObjectiveSettings = _section(ObjectiveSettings)
    train: TrainSettings = _section(TrainSettings)
    cluster: ClusterSettings = _section(ClusterSettings)
    checkpoint: CheckpointSettings = _section(CheckpointSettings)
    tracking: TrackingSettings = _section(TrackingSettings)
    sweep: SweepSettings = _section(SweepSettings)

    @property
    def prefers_tabular(self) -> bool:
        """Whether every member is `tabular` if the data is a table."""
        tuned = any(getattr(self, s).model_fields_set & keys for s, keys in _OPTIMIZER_KEYS.items())
        harmless = {"count", "fuse"}
        return all(
            kind.model == "tabular"
            or not (tuned or kind.model_dump(exclude_defaults=True, exclude=harmless))
            for kind in self.ensemble.kinds()
        )

    def open_keys(self) -> list[tuple[str, str]]:
        """The section and name of each unset key whose default is not known yet."""
        keys = self._left_to_the_model()
        may_be_own = (
            "loss" in self.objective.own_functions() or "objective.loss" in self.sweep.space
        )
        if may_be_own and "diversity" not in self.objective.model_fields_set:
            keys.append(("objective", "diversity"))
        if self.ensemble.folds == "auto" and "size" not in self.ensemble.model_fields_set:
            keys.append(("ensemble", "size"))
        return keys

    def _left_to_the_model(self) -> list[tuple[str, str]]:
        has_own = any(k.model == "tabular" or k.backbone for k in self.ensemble.kinds())
        swept = any(key.endswith((".model", ".members", ".backbone")) for key in self.sweep.space)
        if not (self.prefers_tabular or has_own or swept):
            return []
        return [
            (section, key)
            for section, keys in _LEFT_TO_THE_MODEL.items()
            for key in sorted(keys - getattr(self, section).model_fields_set)
        ]

    @model_serializer(mode="wrap")
    def _leave_open_keys_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        tree: dict[str, Any] = dump(self)
        for section, key in self.open_keys():
            tree.get(section, {}).pop(key, None)
        return tree

    def model_sections(self) -> Sequence[EnsembleSettings | MemberSettings]:
        """The parts that name a model."""
        whole: list[EnsembleSettings] = [self.ensemble]
        return self.ensemble.members or whole

    def absolute(self) -> Self:
        """A copy whose paths do not depend on the working folder."""
        config = self.model_copy(deep=True)
        config.data = config.data.absolute()
        if (earlier := config.ensemble.start_from) and ":/" not in earlier:
            config.ensemble.start_from = str(Path(earlier).expanduser().resolve())
        config.ensemble.trees = [
            each if each in TREE_LIBRARIES else str(Path(each).expanduser().resolve())
            for each in config.ensemble.trees
        ]
        for key, function in config.objective.own_functions().items():
            setattr(config.objective, key, references.absolute(function))
        for kind in config.model_sections():
            kind.model = references.absolute(kind.model)
            kind.backbone = kind.backbone and _absolute_backbone(kind.backbone)
            kind.weights = kind.weights and str(Path(kind.weights).expanduser().resolve())
        return config

    def check_member_count(self) -> None:
        """While the folds are `auto`, it allows the workers that they could have."""
        ensemble, cluster = self.ensemble, self.cluster
        most = ensemble.total
        if most > MAX_MEMBERS:
            raise ValueError(
                f"ensemble.size times ensemble.folds is over the limit, {MAX_MEMBERS}."
            )
        if ensemble.folds == "auto":
            most *= AUTO_FOLDS
        if cluster.workers > most * cluster.workers_per_member:
            folds = f" times ensemble.folds={ensemble.folds}" if ensemble.folds else ""
            if cluster.workers_per_member > 1:
                folds += f" times cluster.workers_per_member={cluster.workers_per_member}"
            raise ValueError(
                f"cluster.workers={cluster.workers} exceeds ensemble.size={ensemble.size}"
                f"{folds}, and every worker needs a member. Lower cluster.workers, or raise "
                "ensemble.size or cluster.workers_per_member."
            )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self.check_member_count()
        train = self.train
        if self.data.text is not None and not all(k.backbone for k in self.ensemble.kinds()):
            raise ValueError(
                f"With data.text, every member needs a backbone, as in {TEXT_BACKBONE}"
            )
        if self.data.use_columns and not all(k.backbone for k in self.ensemble.kinds()):
            raise ValueError(
                "data.use_columns joins a table's columns with its text or images, so every "
                "member needs a backbone (ensemble.backbone)."
            )
        tunes = any(kind.finetune != "head" for kind in self.ensemble.kinds())
        if tunes and self.data.text is not None and self.data.unlabelled == "shuffled":
            raise ValueError("data.unlabelled=shuffled cannot mix texts. Give a file of them.")
        left_open = [key for _, key in self.open_keys()]
        if train.warmup_epochs > train.epochs and "epochs" not in left_open:
            raise ValueError(f"train.warmup_epochs exceeds train.epochs={train.epochs}.")
        kinds = self.ensemble.kinds()
        own = "adamw" if "optimizer" in left_open else train.optimizer
        usual = [own if k.model == "tabular" or k.backbone else train.optimizer for k in kinds]
        adamw = [(k.optimizer or name) == "adamw" for k, name in zip(kinds, usual, strict=True)]
        if (train.weight_decay and not any(adamw)) or any(
            kind.weight_decay and not uses for kind, uses in zip(kinds, adamw, strict=True)
        ):
            raise ValueError("weight_decay needs optimizer=adamw. Otherwise use objective.l2.")
        return self
