"""Turns a config and its data into the spec that every worker receives."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar, cast

import numpy as np
import torch

from analysis.io.errors import InputError
from members import references
from members.backbones.preprocessing import BackbonePreprocessor
from members.data.base import Split
from members.data.batches import Batch, BatchLoader, BatchSampler, Shard
from members.data.block_sampler import sampler_for
from members.data.example_weights import BatchWeights, ExampleWeights
from members.data.loading import Data
from members.data.shuffled import ShuffledSplit
from members.diversity import DiversityTerm
from members.execution.checks import MemoryBudget, check_module, check_restores
from members.execution.choosing import choose_execution
from members.models.building import ModelBuilder, find_factory
from members.models.tabular_defaults import TabularDefaults, draw_samples
from members.models.weights import read_starting_weights
from members.objective import Objective
from members.own_terms import OwnLoss, OwnMeasure
from members.randomness import CPU, preserved_globals
from members.seeds import derive_seed
from members.specs import Measure, MemberConfig, MemberSpec, OptimizerSpec, TrainedMember
from members.task import Task, make_task
from orchestrator.config.schema import (
    ClusterSettings,
    Config,
    MemberSettings,
    ObjectiveSettings,
    TrainSettings,
)
from orchestrator.errors import ConfigError
from orchestrator.training.backbones import on_backbone
from orchestrator.training.defaults import resolve
from orchestrator.training.start_from import continued

_PROBE_EXAMPLES = 8
_STORED_FROM_DISK = 50_000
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
    folds: np.ndarray | None
    """[N] the fold of each training example, which is then a validation example too."""
    unlabelled: Split | None
    loader_workers: int | None

    @property
    def task(self) -> Task:
        return self.objective.task

    @property
    def is_joint(self) -> bool:
        coupled = self.objective.diversity != 0 or self.unlabelled is not None
        return coupled and len(self.members) > self.objective.term.folds

    def stored_every(self, name: str) -> int:
        """Of every so many rows of a split, one gets stored predictions."""
        split = self.splits[name]
        most = self.settings.analysed_rows or (_STORED_FROM_DISK if split.is_on_disk else None)
        return math.ceil(len(split) / most) if name == "train" and most else 1

    def for_workers(self) -> Self:
        """Without a table's decoded values, which only the driver uses."""
        splits = {id(split): copy.copy(split) for split in self.splits.values()}
        for split in splits.values():
            vars(split).pop("values", None)
        return replace(self, splits={name: splits[id(own)] for name, own in self.splits.items()})

    def sharded_term(self, shards: int) -> DiversityTerm:
        """The term for one of so many parts of each batch."""
        count, classes = self.objective.term.unlabelled
        return replace(self.objective.term, unlabelled=(Shard(of=shards).size(count), classes))

    def batch_weights(self, members: Sequence[MemberSpec]) -> BatchWeights | None:
        """None where all training examples count alike for every member."""
        train = self.splits["train"]
        weights = ExampleWeights(train.targets, train.weights, self.class_weights, self.folds)
        if weights.are_equal:
            return None
        return BatchWeights(weights, [member.config.fold for member in members])


@torch.inference_mode(False)
@preserved_globals(CPU)
def make_spec(
    config: Config, data: Data, train_a_step: bool = True, embedded_ray: bool = False
) -> tuple[TrainingSpec, Config]:
    """The spec, and the config with every `auto` and relative path resolved.

    Builds and tries each model here, so that bad input shows before any worker starts.
    """
    config = resolve(config, data)
    wanted, train, kinds = config.objective, data.splits["train"], config.ensemble.kinds()
    task = make_task(data.info, wanted.task_name, wanted.label_smoothing)
    _check_against_data(config, data, task)
    folds = config.ensemble.fold_count
    backbones = data.preprocessor if isinstance(data.preprocessor, BackbonePreprocessor) else None
    builder = ModelBuilder(
        task,
        {kind.model: find_factory(kind.model) for kind in kinds},
        {k.weights: read_starting_weights(Path(k.weights)) for k in kinds if k.weights},
        draw_samples(data, task, folds) if any(k.model == "tabular" for k in kinds) else (),
        backbones=backbones,
    )
    loader = BatchLoader(train, task.targets(train.targets), CPU)
    batch = next(loader.evaluation(np.arange(len(train)), _PROBE_EXAMPLES))
    is_here = not config.cluster.workers or embedded_ray
    on_gpu = _trains_on_gpu(config.cluster, is_here)
    configs: list[MemberConfig] = []
    memory = MemoryBudget()
    for place, (kind, section) in enumerate(zip(kinds, config.model_sections(), strict=True)):
        member = _member_config(kind, config, data)
        if backbones is not None and kind.backbone:
            member = on_backbone(member, kind, backbones.names[place])
            if kind.factory:
                backbones.locate(backbones.names[place], kind.factory)
        fuse = _either(kind.fuse, config.ensemble.fuse)
        try:
            count = kind.count * folds if is_here and not on_gpu else 1
            module = memory.build(builder, member, batch.inputs, count)
            check_module(module, member.model, task, batch.inputs, config.train.batch_size)
            if train_a_step and references.is_reference(member.model):
                check_restores(member, builder, batch)
        except Exception as error:
            is_users = references.is_reference(member.model) and not isinstance(error, InputError)
            if on_gpu is False or not is_users:
                raise
            member = replace(member, needs_gpu=True, fuse=fuse is True)
        else:
            asked = None if fuse == "auto" else bool(fuse)
            member = choose_execution(
                member, builder, module, batch, kind.count, asked, on_gpu is not False
            )
        section.fuse = (on_gpu or "auto") if member.fuse_on_gpu else member.fuse
        configs.append(member)
    members = _members(config, configs, data.trained)
    for spec in {repr(m.config): m for m in members if m.trained}.values():
        if not spec.config.needs_gpu:
            builder.build_member(spec, batch.inputs)
    unlabelled = _unlabelled(config, data)
    count = 0 if unlabelled is None else min(len(unlabelled), config.train.batch_size)
    objective = _objective(wanted, task, folds, count)
    _check_own_terms(objective, batch, config.ensemble.size)
    sampler = sampler_for(train, config.train.batch_size, config.train.epochs, config.seed)
    weights = _class_weights(config, data)
    training = TrainingSpec(
        members,
        builder,
        objective,
        config.train,
        sampler,
        data.splits,
        weights,
        data.folds,
        unlabelled,
        config.data.loader_workers,
    )
    return training, config


def _members(
    config: Config, configs: list[MemberConfig], trained: Sequence[TrainedMember]
) -> list[MemberSpec]:
    """Fold by fold and kind by kind, with an earlier run's members before those that are added."""
    members: list[MemberSpec] = []
    kinds, is_identical = config.ensemble.kinds(), config.ensemble.init == "identical"
    for fold, place in itertools.product(range(config.ensemble.fold_count), range(len(kinds))):
        member, kind = replace(configs[place], fold=fold), kinds[place]
        earlier = [each for each in trained if (each.fold, each.kind) == (fold, place)]
        for _, old in itertools.zip_longest(range(kind.count), earlier):
            index = len(members)
            stream_seed = derive_seed(config.seed, "run", index)
            if old is None:
                # An earlier member may have begun at this index.
                purpose = f"init after {len(trained)}" if trained else "init"
                seed = derive_seed(config.seed, purpose, 0 if is_identical else index)
                members.append(MemberSpec(index, member, seed, stream_seed))
            else:
                own = continued(member, old, kind.model_args)
                members.append(MemberSpec(index, own, old.seed, stream_seed, old.weights))
    return members


def _trains_on_gpu(cluster: ClusterSettings, is_here: bool) -> bool | None:
    """None where only the cluster knows."""
    if cluster.device != "auto" or cluster.gpus_per_worker:
        return cluster.device != "cpu"
    return torch.cuda.is_available() if is_here else None


def _objective(wanted: ObjectiveSettings, task: Task, folds: int, unlabelled: int) -> Objective:
    own = wanted.own_functions()
    loss = OwnLoss.named(own["loss"]) if "loss" in own else None
    measure = OwnMeasure.named(own["measure"]) if "measure" in own else None
    # Beside the user's own measure, the curves show the paper's.
    name = task.term("tight" if measure else cast(Measure, wanted.measure))
    term = DiversityTerm(name, folds, (unlabelled, task.width), gathers=measure is not None)
    return Objective(task, term, wanted.diversity, wanted.unlabelled_diversity or 0, loss, measure)


@torch.enable_grad()
def _check_own_terms(objective: Objective, batch: Batch, members: int) -> None:
    """Calls the user's functions once, on made-up outputs."""
    if objective.own_loss is None and objective.own_measure is None:
        return
    task = objective.task
    # As many examples as no other axis has, so that a result along the wrong one shows.
    examples = next(n for n in (7, 8, 9) if n not in (members, task.width))
    targets = batch.targets[torch.arange(examples) % len(batch.targets)]
    outputs = task.outputs(torch.randn(members, len(targets), task.width))
    if objective.own_loss is not None:
        objective.own_loss(outputs[:1].requires_grad_(), targets)
    if (measure := objective.own_measure) is not None:
        values = outputs if measure.takes_outputs else task.scores(outputs, targets)
        measure.gradient(values, targets, task)


def _either(own: T | None, general: T) -> T:
    return general if own is None else own


def _member_config(kind: MemberSettings, config: Config, data: Data) -> MemberConfig:
    optimizer = OptimizerSpec(
        name=_either(kind.optimizer, config.train.optimizer),
        lr=_either(kind.lr, config.train.lr),
        momentum=_either(kind.momentum, config.train.momentum),
        l2=_either(kind.l2, config.objective.l2),
        weight_decay=_either(kind.weight_decay, config.train.weight_decay),
        clip=config.train.clip,
    )
    model_args = kind.model_args
    if kind.model == "tabular":
        defaults = TabularDefaults.of(data)
        model_args = defaults.model_args | model_args
        optimizer = replace(optimizer, beta2=0.95, factors=defaults.factors, averaging=6.0)
    return MemberConfig(
        kind.model,
        model_args,
        optimizer,
        kind.weights or None,
        compile=config.train.compile,
        dtype=str(torch.get_default_dtype()).removeprefix("torch."),
    )


def _check_against_data(config: Config, data: Data, task: Task) -> None:
    if len(data.splits["train"]) < 2:
        raise InputError("Training needs at least 2 examples.")
    if config.train.patience is not None and not len(data.splits["validation"]):
        raise ConfigError("train.patience needs validation data. Raise data.validation.")
    joins_batches = config.ensemble.folds or config.objective.unlabelled_diversity
    if joins_batches and getattr(data.preprocessor.encoder, "collated", False):
        raise ConfigError(
            "ensemble.folds and data.unlabelled join batches, which a Dataset's collate_fn may "
            "pad to different lengths. Pad in the Dataset's items instead."
        )
    for key in ("class_weights", "label_smoothing", "unlabelled_diversity"):
        if getattr(config.objective, key) and key not in task.objective_keys:
            raise ConfigError(
                f"objective.{key} is for classification, but the task is {data.info.task}."
            )


def _unlabelled(config: Config, data: Data) -> Split | None:
    """The inputs on which members are to differ, if the objective has that term."""
    if not config.objective.unlabelled_diversity or config.ensemble.size == 1:
        return None
    if config.data.unlabelled == "shuffled":
        return ShuffledSplit(data.splits["train"], data.feature_columns)
    if data.unlabelled is None:
        raise ConfigError("objective.unlabelled_diversity needs data.unlabelled.")
    return data.unlabelled


def _class_weights(config: Config, data: Data) -> np.ndarray | None:
    wanted = config.objective.class_weights
    if not wanted:
        return None
    if wanted == "balanced":
        train = data.splits["train"]
        totals = np.bincount(train.targets, train.weights, data.info.outputs)
        even = totals.sum() / len(totals)
        # A class that training lacks must not outweigh the others in validation.
        return even / np.where(totals > 0, totals, even)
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
