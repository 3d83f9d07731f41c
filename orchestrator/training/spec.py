"""Turns a config and its data into the job that every worker receives."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from analysis.io.errors import InputError
from members import references
from members.data.base import Data, Split
from members.execution.checks import MemoryBudget, check_module, check_restores
from members.execution.choosing import choose_execution
from members.models.building import ModelBuilder, default_model, find_factory
from members.models.weights import read_starting_weights
from members.objective import Objective
from members.randomness import CPU, preserved_globals
from members.seeds import derive_seed
from members.specs import MemberConfig, MemberSpec, OptimizerSpec
from orchestrator.config.schema import Config, MemberSettings
from orchestrator.errors import ConfigError
from orchestrator.training.schedule import Schedule

_PROBE_EXAMPLES = 8
T = TypeVar("T")


@dataclass(frozen=True)
class TrainingSpec:
    specs: list[MemberSpec]
    builder: ModelBuilder
    objective: Objective
    schedule: Schedule
    splits: dict[str, Split]
    class_weights: np.ndarray | None

    @property
    def is_joint(self) -> bool:
        return self.objective.diversity != 0 and len(self.specs) > 1


@torch.inference_mode(False)
@preserved_globals(CPU)
def make_spec(
    config: Config, data: Data, train_a_step: bool = True, embedded_ray: bool = False
) -> tuple[TrainingSpec, Config]:
    """The job, and the config with every `auto` and relative path resolved.

    Builds and tries each model here, so that bad input shows before any worker starts.
    """
    config = config.absolute()
    _check_against_data(config, data)
    kinds = config.ensemble.kinds()
    for kind in kinds:
        kind.model = default_model(data.info) if kind.model == "auto" else kind.model
    builder = ModelBuilder(
        data.info,
        {kind.model: find_factory(kind.model) for kind in kinds},
        {k.weights: read_starting_weights(Path(k.weights)) for k in kinds if k.weights},
    )
    train = data.splits["train"]
    example = train.inputs(np.arange(min(len(train), _PROBE_EXAMPLES)))
    specs: list[MemberSpec] = []
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    memory, cluster = MemoryBudget(), config.cluster
    on_gpu = cluster.device != "cpu" and torch.cuda.is_available()
    trains_here = not on_gpu and (not cluster.workers or embedded_ray)
    for kind in kinds:
        optimizer = _optimizer(kind, config)
        recipe = MemberConfig(
            kind.model, kind.model_args, optimizer, kind.weights or None, dtype=dtype
        )
        module = memory.build(builder, recipe, example, kind.count if trains_here else 1)
        check_module(module, recipe.model, data.info, example, config.train.batch_size)
        if train_a_step and references.is_reference(recipe.model):
            check_restores(recipe, builder, example)
        fuse = _either(kind.fuse, config.ensemble.fuse)
        wanted_fuse = None if fuse == "auto" else bool(fuse)
        recipe = choose_execution(recipe, builder, module, example, kind.count, wanted_fuse)
        kind.fuse = recipe.fuse
        for index in range(len(specs), len(specs) + kind.count):
            source = 0 if config.ensemble.init == "identical" else index
            seeds = derive_seed(config.seed, "init", source), derive_seed(config.seed, "run", index)
            specs.append(MemberSpec(index, recipe, *seeds))
    if not config.ensemble.members:
        resolved = kinds[0].model_dump(include={"model", "weights", "fuse"})
        config.ensemble = config.ensemble.model_copy(update=resolved)
    wanted = config.objective
    objective = Objective(data.info.task, wanted.diversity, wanted.measure, wanted.label_smoothing)
    schedule = Schedule(config.train, len(train), config.seed)
    job = TrainingSpec(
        specs, builder, objective, schedule, data.splits, _class_weights(config, data)
    )
    return job, config


def _either(own: T | None, general: T) -> T:
    return general if own is None else own


def _optimizer(kind: MemberSettings, config: Config) -> OptimizerSpec:
    return OptimizerSpec(
        name=_either(kind.optimizer, config.train.optimizer),
        lr=_either(kind.lr, config.train.lr),
        momentum=_either(kind.momentum, config.train.momentum),
        l2=_either(kind.l2, config.objective.l2),
        weight_decay=_either(kind.weight_decay, config.train.weight_decay),
        clip=config.train.clip,
    )


def _check_against_data(config: Config, data: Data) -> None:
    if len(data.splits["train"]) < 2:
        raise InputError("Training needs at least 2 examples.")
    if config.train.patience is not None and not len(data.splits["validation"]):
        raise ConfigError("train.patience needs validation data. Raise data.validation.")
    for key in ("class_weights", "label_smoothing"):
        if data.info.task == "regression" and getattr(config.objective, key):
            raise ConfigError(f"objective.{key} is for classification, but the task is regression.")


def _class_weights(config: Config, data: Data) -> np.ndarray | None:
    wanted = config.objective.class_weights
    if not wanted:
        return None
    if wanted == "balanced":
        counts = np.bincount(data.splits["train"].targets, minlength=data.info.outputs)
        return counts.sum() / len(counts) / np.maximum(counts, 1)
    labels = [str(name) for name in data.info.names]
    weights = np.ones(len(labels))
    for label, weight in wanted.items():
        if str(label) not in labels:
            raise ConfigError(
                f"objective.class_weights names '{label}', but the labels are "
                f"{', '.join(labels[:20])}."
            )
        weights[labels.index(str(label))] = weight
    return weights
