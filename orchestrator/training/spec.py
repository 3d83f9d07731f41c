"""Turns a config and its data into the spec that every worker receives."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from analysis.io.errors import InputError
from members import references
from members.data.base import Split
from members.data.batches import BatchLoader, BatchSampler
from members.data.loading import Data
from members.diversity import DiversityTerm
from members.execution.checks import MemoryBudget, check_module, check_restores
from members.execution.choosing import choose_execution
from members.models.building import ModelBuilder, default_model, find_factory
from members.models.weights import read_starting_weights
from members.objective import Objective
from members.randomness import CPU, preserved_globals
from members.seeds import derive_seed
from members.specs import MemberConfig, MemberSpec, OptimizerSpec
from members.task import Task, make_task
from orchestrator.config.schema import Config, MemberSettings, TrainSettings
from orchestrator.errors import ConfigError

_PROBE_EXAMPLES = 8
T = TypeVar("T")


@dataclass(frozen=True)
class TrainingSpec:
    members: list[MemberSpec]
    builder: ModelBuilder
    objective: Objective
    settings: TrainSettings
    sampler: BatchSampler
    splits: dict[str, Split]
    class_weights: np.ndarray | None

    @property
    def task(self) -> Task:
        return self.objective.task

    @property
    def is_joint(self) -> bool:
        return self.objective.diversity != 0 and len(self.members) > 1

    @property
    def total_steps(self) -> int:
        return self.settings.epochs * self.sampler.steps_per_epoch


@torch.inference_mode(False)
@preserved_globals(CPU)
def make_spec(
    config: Config, data: Data, train_a_step: bool = True, embedded_ray: bool = False
) -> tuple[TrainingSpec, Config]:
    """The spec, and the config with every `auto` and relative path resolved.

    Builds and tries each model here, so that bad input shows before any worker starts.
    """
    config = resolve(config, data)
    _check_against_data(config, data)
    wanted, train, kinds = config.objective, data.splits["train"], config.ensemble.kinds()
    task = make_task(data.info, wanted.label_smoothing)
    builder = ModelBuilder(
        task,
        {kind.model: find_factory(kind.model) for kind in kinds},
        {k.weights: read_starting_weights(Path(k.weights)) for k in kinds if k.weights},
    )
    loader = BatchLoader(train, task.targets(train.targets), CPU)
    batch = next(loader.evaluation(np.arange(len(train)), _PROBE_EXAMPLES))
    on_gpu = config.cluster.device != "cpu" and torch.cuda.is_available()
    trains_here = not on_gpu and (not config.cluster.workers or embedded_ray)
    members: list[MemberSpec] = []
    memory = MemoryBudget()
    for kind, section in zip(kinds, config.model_sections(), strict=True):
        member = _member_config(kind, config)
        module = memory.build(builder, member, batch.inputs, kind.count if trains_here else 1)
        check_module(module, member.model, task, batch.inputs, config.train.batch_size)
        if train_a_step and references.is_reference(member.model):
            check_restores(member, builder, batch)
        fuse = _either(kind.fuse, config.ensemble.fuse)
        asked = None if fuse == "auto" else bool(fuse)
        member = choose_execution(member, builder, module, batch, kind.count, asked)
        section.fuse = member.fuse
        for index in range(len(members), len(members) + kind.count):
            source = 0 if config.ensemble.init == "identical" else index
            seeds = derive_seed(config.seed, "init", source), derive_seed(config.seed, "run", index)
            members.append(MemberSpec(index, member, *seeds))
    objective = Objective(task, DiversityTerm(task.term(wanted.measure)), wanted.diversity)
    sampler = BatchSampler(len(train), config.train.batch_size, config.seed)
    weights = _class_weights(config, data)
    spec = TrainingSpec(members, builder, objective, config.train, sampler, data.splits, weights)
    return spec, config


def resolve(config: Config, data: Data) -> Config:
    """A copy with absolute paths, and with what `auto` stands for on this data."""
    config = config.absolute()
    for kind in config.model_sections():
        kind.model = default_model(data.info) if kind.model == "auto" else kind.model
    return config


def _either(own: T | None, general: T) -> T:
    return general if own is None else own


def _member_config(kind: MemberSettings, config: Config) -> MemberConfig:
    optimizer = OptimizerSpec(
        name=_either(kind.optimizer, config.train.optimizer),
        lr=_either(kind.lr, config.train.lr),
        momentum=_either(kind.momentum, config.train.momentum),
        l2=_either(kind.l2, config.objective.l2),
        weight_decay=_either(kind.weight_decay, config.train.weight_decay),
        clip=config.train.clip,
    )
    return MemberConfig(
        kind.model,
        kind.model_args,
        optimizer,
        kind.weights or None,
        compile=config.train.compile,
        dtype=str(torch.get_default_dtype()).removeprefix("torch."),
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
