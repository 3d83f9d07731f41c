"""The members of several ensembles as one stack, of which each ensemble's tensors become views."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from members.data.base import to_device
from members.data.batches import Batch
from members.execution.group import MemberGroup
from members.execution.modules import StackedMembers, clip_stacked
from members.execution.optimizer import Optimizer
from members.specs import MemberConfig, MemberSpec, OptimizerSpec

# Models in which `model_args.dropout` is the rate of every mask, and changes nothing else.
DROPOUT_MODELS = ("mlp", "head", "tabular")


def stack_key(group: MemberGroup) -> str | None:
    """Equal for groups that can form one PackedGroup, and None where members run one by one."""
    if not all(isinstance(kind, StackedMembers) and kind.config.fuse for kind in group.kinds):
        return None
    return repr([_shape(kind.config) for kind in group.kinds])


class PackedMembers:
    """One kind of member of all the ensembles. Neighbours with equal optimisers share a call."""

    def __init__(self, parts: Sequence[StackedMembers]) -> None:
        self._parts = parts
        # A model without dropout lacks those layers, and so numbers the others differently.
        rates = [_dropout(part) for part in parts]
        template = parts[int(np.argmax(rates))]
        self.config = template.config
        self.set_training(True)
        stacked = _concatenate(template, parts)
        self._trained = {name: tensor for name, tensor in stacked.items() if tensor.requires_grad}

        self._optimizers: list[Optimizer] = []
        self._sizes: list[int] = []
        for spec, run in itertools.groupby(parts, key=lambda part: part.config.optimizer):
            alike, first = list(run), sum(self._sizes)
            self._sizes.append(sum(len(part.modules) for part in alike))
            rows = slice(first, sum(self._sizes))
            optimizer = Optimizer(spec, [(n, t.detach()[rows]) for n, t in self._trained.items()])
            optimizer.take_over([part.optimizer for part in alike])
            self._optimizers.append(optimizer)

        seeds = [seed for part in parts for seed in part.seeds]
        own_rates = [rate for part, rate in zip(parts, rates, strict=True) for _ in part.seeds]
        self._call = template.forward_over(stacked, seeds, own_rates if any(rates) else None)

    def forward(self, batch: Batch) -> Tensor:
        """[m, n, width] raw outputs, in training mode if the batch has a step."""
        self.set_training(batch.step is not None)
        return self._call(batch)

    def set_training(self, training: bool) -> None:
        for part in self._parts:
            part.set_training(training)

    def step(self, step: int, lr_factor: float) -> None:
        for k, tensor in enumerate(self._trained.values()):
            if tensor.grad is not None:
                gradients = tensor.grad.split_with_sizes(self._sizes)
                for optimizer, gradient in zip(self._optimizers, gradients, strict=True):
                    optimizer.parameters[k].grad = gradient
                tensor.grad = None
        for optimizer in self._optimizers:
            if optimizer.spec.clip is not None:
                clip_stacked(optimizer.parameters, optimizer.spec.clip)
            optimizer.step(step, lr_factor)


class PackedGroup(MemberGroup):
    """Trains and validates groups of one `stack_key`. Each still saves and exports its members.

    Attributes:
        owners: [m] the group of each member. A group's members keep their order.
    """

    def __init__(self, groups: Sequence[MemberGroup]) -> None:
        first = groups[0]
        self._groups, self.ensembles = groups, len(groups)
        self.device, self.mixed_precision = first.device, first.mixed_precision
        self._shares_blocks = False
        specs: list[MemberSpec] = []
        computations, owners = [], []
        for place in range(len(first.kinds)):
            parts = [cast(StackedMembers, group.kinds[place]) for group in groups]
            order = np.argsort([repr(part.config.optimizer) for part in parts], kind="stable")
            computations.append(PackedMembers([parts[owner] for owner in order]))
            for owner in order:
                before = sum(len(kind.modules) for kind in groups[owner].kinds[:place])
                count = len(parts[owner].modules)
                specs += groups[owner].specs[before : before + count]
                owners += [owner] * count
        self.specs, self._computations = specs, computations
        self.owners = np.array(owners)
        folds = np.array([spec.config.fold for spec in self.specs])
        self._owners_by_fold = {
            fold: to_device(self.owners[folds == fold], self.device) for fold in set(folds.tolist())
        }

    def is_light(self, batch_size: int) -> bool:
        return all(group.is_light(batch_size) for group in self._groups)

    def sum_by_ensemble(self, values: Tensor, fold: int) -> Tensor:
        sums = values.new_zeros(self.ensembles, *values.shape[1:])
        return sums.index_add_(0, self._owners_by_fold[fold], values)


def _concatenate(template: StackedMembers, parts: Sequence[StackedMembers]) -> dict[str, Tensor]:
    """The parts' tensors end to end, under the template's names, but for those that all share."""
    stacked = {}
    by_position = zip(*(part.tensors().items() for part in parts), strict=True)
    for (name, first), named in zip(template.tensors().items(), by_position, strict=True):
        is_shared = [own in part.shared for part, (own, _) in zip(parts, named, strict=True)]
        if all(is_shared) and all(tensor[0].equal(first[0]) for _, tensor in named):
            continue
        whole = torch.cat([tensor.detach() for _, tensor in named])
        views = whole.split([len(tensor) for _, tensor in named])
        for part, (own, _), view in zip(parts, named, views, strict=True):
            if own not in part.shared:
                part.store_in(own, view)
        stacked[name] = whole.detach().requires_grad_(first.requires_grad)
    return stacked


def _dropout(members: StackedMembers) -> float:
    """The rate of a model in DROPOUT_MODELS. Other models' masks are alike in all parts."""
    if members.config.model not in DROPOUT_MODELS:
        return 0.0
    model = members.modules[0]
    layers = [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]
    return float(getattr(model, "dropout", max(layers, default=0)))


def _shape(config: MemberConfig) -> MemberConfig:
    arguments = dict(sorted(config.model_args.items()))
    if config.model in DROPOUT_MODELS:
        arguments.pop("dropout", None)
    return replace(config, model_args=arguments, optimizer=OptimizerSpec(), fuse_on_gpu=False)
