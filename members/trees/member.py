"""Boosted trees as a module that takes the networks' inputs and gives their kind of output."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from analysis.io.atomic import atomic_write
from analysis.io.errors import InputError
from analysis.io.onnx_graph import Graph, Value
from analysis.io.text import quoted
from members.data.base import DataInfo
from members.task import Task
from members.trees.boosters import LIBRARIES, Booster, Boosting
from members.trees.columns import TreeColumns
from members.trees.examples import TreeData

TREES = "trees"
"""Their kind in model.json."""
# No class is less likely than exp(-16) times the likeliest, not even one that training lacked.
LOGIT_RANGE = 16.0


@dataclass(frozen=True)
class TreeJob:
    """One member to fit. The fields from `variant` on are those of Boosting."""

    library: str
    seed: int
    fold: int | None = None
    ignores_trend: bool = False
    """Whether it takes only the cycles from data.time."""
    variant: int = 0
    quick: bool = False
    rounds: list[int] | None = None
    """One for each booster."""
    seconds: float | None = None


class TreeMember(nn.Module):
    """One booster for the classes, or one for each target or label. They run on the CPU.

    Attributes:
        spreads: Beside Gaussian members, each target's constant spread, as those give theirs.
    """

    def __init__(
        self, library: str, boosters: list[Booster], columns: TreeColumns, spreads: list[float]
    ) -> None:
        super().__init__()
        self.library, self.boosters, self.columns = library, boosters, columns
        self.spreads = spreads
        self.eval()

    @classmethod
    def fit(cls, data: TreeData, job: TreeJob) -> Self:
        info, (train, validation) = data.task.info, data.for_fold(job.fold)
        classes = data.task.booster_classes
        how = Boosting(
            classes,
            data.columns.categorical,
            job.seed,
            job.variant,
            job.quick,
            in_folds=data.folds is not None,
            ignored=data.trend if job.ignores_trend else None,
        )
        parts = [(train, validation)]
        if train.targets.ndim == 2:
            parts = [
                (train.of_target(target), validation and validation.of_target(target))
                for target in range(info.outputs)
            ]
        seconds = None if job.seconds is None else job.seconds / len(parts)
        boosters = []
        for place, (own, held_out) in enumerate(parts):
            rounds = None if job.rounds is None else job.rounds[place]
            own_way = replace(how, rounds=rounds, seconds=seconds)
            try:
                booster = LIBRARIES[job.library].fit(own, None if rounds else held_out, own_way)
            except InputError as error:
                which = f" (for {quoted(info.names[place])})" if len(parts) > 1 else ""
                raise InputError(f"{error}{which}") from None
            boosters.append(booster)
        member = cls(job.library, boosters, data.columns, [])
        if data.task.has_std:
            examples = validation or train
            errors = member._scores(examples.matrix) - examples.targets
            stds = np.sqrt(np.mean(errors**2, axis=0)).clip(1e-6)
            member.spreads = (stds + np.log(-np.expm1(-stds))).tolist()  # Undoes a softplus.
        return member

    @property
    def rounds(self) -> list[int]:
        return [booster.rounds for booster in self.boosters]

    @property
    def timed_out(self) -> bool:
        return any(booster.timed_out for booster in self.boosters)

    def forward(self, x: Tensor) -> Tensor:
        scores = self._scores(self.columns.transform(x.cpu().numpy()))
        if self.spreads:
            scores = np.hstack([scores, np.tile(self.spreads, (len(scores), 1))])
        return torch.from_numpy(scores).float().to(x.device)

    def _scores(self, matrix: np.ndarray) -> np.ndarray:
        parts = [booster.scores(matrix, self.columns.categorical) for booster in self.boosters]
        if parts[0].shape[1] > 1:
            return np.maximum(parts[0], parts[0].max(axis=1, keepdims=True) - LOGIT_RANGE)
        return np.hstack(parts)

    def export(self, graph: Graph, features: Value, task: Task) -> Value:
        """[N, width] doubles in ONNX: probabilities, or outputs in standardised units."""
        matrix = self.columns.export(features)
        parts = [graph.call(each.to_onnx(self.columns.width), matrix)[-1] for each in self.boosters]
        if task.has_probabilities and not task.has_classes:  # Each has those of 0 and of 1.
            parts = [part.take([1]) for part in parts]
        outputs = graph.concatenate(parts).cast(np.float64)
        if not self.spreads:
            return outputs
        stds = task.outputs(torch.tensor(self.spreads * 2)).chunk(2)[1]
        return graph.concatenate([outputs, outputs * 0 + stds.tolist()])

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes the library's own files, and returns the member's entry of model.json."""
        files = [store_file(folder, each.to_bytes(), each.suffix) for each in self.boosters]
        return {
            "kind": TREES,
            "model": self.library,
            "files": files,
            "columns": self.columns.model_dump(mode="json"),
            "spreads": self.spreads,
        }

    @classmethod
    def load(cls, folder: Path, entry: dict[str, Any], info: DataInfo) -> Self:
        library = LIBRARIES[entry["model"]]
        boosters = [library.from_bytes(read_file(folder, name)) for name in entry["files"]]
        return cls(entry["model"], boosters, TreeColumns(**entry["columns"]), entry["spreads"])


def store_file(folder: Path, content: bytes, suffix: str) -> str:
    """Returns the file's name, which follows from its content."""
    name = _file_name(content, suffix)
    atomic_write(folder / name, content)
    return name


def read_file(folder: Path, name: str) -> bytes:
    """Checks the content against the name, since the libraries may crash on a damaged model."""
    try:
        content = (folder / name).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {folder / name}: {error.strerror}.") from None
    if name != _file_name(content, Path(name).suffix):
        raise InputError(f"{folder / name} is truncated or damaged.")
    return content


def _file_name(content: bytes, suffix: str) -> str:
    return f"trees-{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
