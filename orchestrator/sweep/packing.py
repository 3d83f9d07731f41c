"""Which trials train as one stack, and how many of them."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from analysis.io.errors import InputError
from analysis.io.memory import machine_memory
from analysis.sweep.stored import SIZE, Settings, Trial
from members.execution.footprint import step_bytes
from members.execution.packed import DROPOUT_MODELS
from orchestrator.cluster.session import is_embedded, started_here
from orchestrator.config.schema import MAX_MEMBERS, Config
from orchestrator.errors import ConfigError
from orchestrator.sweep.datasets import DatasetCache
from orchestrator.sweep.placement import Placement, TrialResources
from orchestrator.sweep.space import Space
from orchestrator.training.defaults import resolve
from orchestrator.training.spec import make_spec

_OWN_OPTIMIZER = ("optimizer", "lr", "momentum", "weight_decay")
_MAY_DIFFER = {
    "ensemble": ("size", "init"),
    "objective": ("diversity", "measure", "l2"),
    "train": (*_OWN_OPTIMIZER, "clip", "patience", "min_gain"),
}
# Each of these makes a trial more than one pass of stacked members through a fixed schedule.
_PREVENT_PACKING = {
    "ensemble": ("start_from", "trees"),
    "train": ("compile", "time_limit", "refit"),
}
# A larger step leaves a core's caches, and gains nothing from more members.
_CPU_STEP_BYTES = 32 << 20
# The rest is for the data, validation's larger batches, and the copy made when a trial leaves.
_SHARE_OF_MEMORY = 0.25
# The driver cannot see a cluster's GPUs. A pack that does not fit is halved.
_REMOTE_GPU_BYTES = 16 << 30
# From this many members on, `fuse: auto` decides by the model alone.
_MANY_MEMBERS = 4


@dataclass(frozen=True)
class _Shape:
    """Trials of one shape and seed can share a stack, of at most `members`."""

    key: str
    members: int


class Packer:
    """Divides the trials that are ready into packs, each of which takes one trial's resources."""

    def __init__(self, space: Space, placement: Placement, datasets: DatasetCache) -> None:
        self._space, self._placement, self._datasets = space, placement, datasets
        self._by_point: dict[str, _Shape | None] = {}
        self._by_key: dict[str, _Shape | None] = {}

    def plan(
        self, trials: Sequence[Trial], slots: int, limits: Mapping[Trial, int] | None = None
    ) -> list[list[Trial]]:
        """Packs in the order in which to start them. `limits` bound some trials' packs."""
        sweep = self._space.sweep
        if sweep.pack == 1:
            return [[trial] for trial in trials]
        most = len(trials) if sweep.pack == "auto" else sweep.pack
        alike: dict[tuple[_Shape, int, int], list[Trial]] = defaultdict(list)
        packs = []
        for trial in trials:
            shape, limit = self._shape(trial.settings), (limits or {}).get(trial, most)
            if shape is None:
                packs.append([trial])
            else:
                alike[shape, trial.seed, min(limit, most)].append(trial)
        for (shape, _, limit), group in alike.items():
            packs += _divide(group, limit, shape.members)
        # Halves the largest until every slot has as many, so that none idles at the end.
        while len(packs) % slots and len(packs) < len(trials):
            largest = max((pack for pack in packs if len(pack) > 1), key=_members)
            packs.remove(largest)
            packs += _split(largest, 2)
        position = {trial: at for at, trial in enumerate(trials)}
        packs.sort(key=lambda pack: position[pack[0]])
        if alike and not (sweep.asha or sweep.budget):  # To those, the order matters.
            packs.sort(key=_members, reverse=True)
        return packs

    def _shape(self, settings: Settings) -> _Shape | None:
        point = json.dumps(settings)
        if point not in self._by_point:
            try:
                self._by_point[point] = self._find_shape(settings)
            except (ConfigError, InputError, OSError):  # The trial fails alone, and says why.
                self._by_point[point] = None
        return self._by_point[point]

    def _find_shape(self, settings: Settings) -> _Shape | None:
        resources = self._placement.resources(settings)
        config = resources.applied(self._space.config_at(settings))
        data = self._datasets.data(config)
        config = resolve(config, data)
        key = pack_key(config)
        if key is None:
            return None
        key = f"{id(data)} {key}"
        if key not in self._by_key:
            members = self._most_members(config, resources)
            self._by_key[key] = _Shape(key, members) if members else None
        return self._by_key[key]

    def _most_members(self, config: Config, resources: TrialResources) -> int:
        """How many of `ensemble.size` a stack holds; none if they would not be fused."""
        data, probed = self._datasets.data(config), config.model_copy(deep=True)
        probed.cluster.device = "cuda" if resources.gpus else "cpu"
        for kind in probed.ensemble.members:
            kind.count = _MANY_MEMBERS
        probed.ensemble.size = _MANY_MEMBERS * len(probed.ensemble.kinds())
        spec, _ = make_spec(probed, data, train_a_step=False)
        kinds = [member.config for member in spec.members[: probed.ensemble.size : _MANY_MEMBERS]]
        if any(kind.needs_gpu or not (kind.fuse or kind.fuse_on_gpu) for kind in kinds):
            return 0
        example, batch_size = data.splits["train"].inputs(np.arange(2)), spec.sampler.batch_size
        each = max(step_bytes(kind, spec.builder, example, batch_size) for kind in kinds)
        folds = config.ensemble.fold_count
        fitting = min(MAX_MEMBERS, int(self._room(config, resources) / each)) // folds
        return max(1, fitting)

    def _room(self, config: Config, resources: TrialResources) -> float:
        """The bytes that one stack's step may take."""
        if resources.gpus:
            is_here = is_embedded(config.cluster) or started_here()
            whole = _smallest_gpu() if is_here else _REMOTE_GPU_BYTES
            return _SHARE_OF_MEMORY * whole * resources.gpus
        room = _SHARE_OF_MEMORY * machine_memory() / self._placement.slots(resources)
        if self._space.sweep.pack == "auto":
            return min(room, _CPU_STEP_BYTES * resources.cpus)
        return room


def pack_key(config: Config) -> str | None:
    """What the resolved configs of one pack share, but for the seed. None if it cannot pack."""
    tree = config.model_dump(mode="json", exclude={"seed", "sweep"})
    prevented = any(tree[part].get(key) for part, keys in _PREVENT_PACKING.items() for key in keys)
    # The user's own measure gathers and differentiates one ensemble's scores.
    if prevented or config.cluster.workers or "measure" in config.objective.own_functions():
        return None
    for part, keys in _MAY_DIFFER.items():
        for key in keys:
            tree[part].pop(key, None)
    for kind in tree["ensemble"]["members"] or [tree["ensemble"]]:
        for key in ("count", "l2", *_OWN_OPTIMIZER):
            kind.pop(key, None)
        if kind["model"] in DROPOUT_MODELS:
            kind["model_args"].pop("dropout", None)
    # One member has no use for unlabelled examples, and so its batches lack them.
    tree["unlabelled"] = bool(config.objective.unlabelled_diversity) and config.ensemble.size > 1
    return json.dumps(tree, sort_keys=True)


def _smallest_gpu() -> int:
    devices = range(torch.cuda.device_count())
    return min(int(torch.cuda.get_device_properties(index).total_memory) for index in devices)


def _members(pack: Sequence[Trial]) -> int:
    return sum(trial.settings[SIZE] for trial in pack)


def _divide(group: list[Trial], most_trials: int, most_members: int) -> list[list[Trial]]:
    """Packs of neighbours within both limits. A trial that exceeds them by itself stays alone."""
    if len(group) == 1 or (len(group) <= most_trials and _members(group) <= most_members):
        return [group]
    count = math.ceil(_members(group) / most_members)
    if count > 1:
        parts = _split(group, min(count, len(group)))
    else:
        places = np.array_split(np.arange(len(group)), math.ceil(len(group) / most_trials))
        parts = [[group[at] for at in part] for part in places]
    return [pack for part in parts for pack in _divide(part, most_trials, most_members)]


def _split(group: list[Trial], count: int) -> list[list[Trial]]:
    """From 2 to `count` runs of neighbours, with about as many members each."""
    sizes = np.array([trial.settings[SIZE] for trial in group])
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    parts: dict[int, list[Trial]] = defaultdict(list)
    for trial, middle in zip(group, middles, strict=True):
        parts[int(middle * count)].append(trial)
    return list(parts.values())
