"""Every member's outputs on one set of examples, wherever they are kept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from analysis.origins import Origin, default_weights
from analysis.predictor import Predictor
from analysis.provenance import Provenance
from analysis.scratch import CHUNK_VALUES
from analysis.tasks import task_of
from analysis.tasks.base import Task

Kind = Literal["probs", "log_probs", "votes", "values", "gaussian", "multilabel"]
Split = Literal["train", "validation", "test"]
SPLITS = ("train", "validation", "test")

# The fewest examples that weights, a temperature or a subset are fitted on.
MIN_FIT_EXAMPLES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """Outputs of M members on N examples. Big ones stay on disk until asked for.

    Attributes:
        kind: What the outputs are: [M, N, C] "probs" or "log_probs", [M, N] "votes",
            [M, N, D] "values", [M, N, 2D] "gaussian": means, then standard deviations, or
            [M, N, L] "multilabel": logits.
        members: The M members' names.
        names: The C class labels, or the names of the D targets or L labels.
        labels: [N] class indices, [N, D] targets, or [N, L] labels of 0 or 1.
        rows: [N] positions of the examples in the user's data.
        blocks: Yields the outputs as consecutive blocks of examples.
        split: The part of the data these examples are.
        weight_norms: Squared L2 norm of each member's weights, if known.
        l2: The L2 coefficient they were trained with, if known.
        provenance: How the examples were drawn and what has seen them.
        input_distances: [N] how far each input lies outside the training range, if known.
        target: The name of the column that holds the classes, if known.
        sample_weights: [N] those of `data.weight`, if any.
        class_weights: [C] those of `objective.class_weights`, if any.
        own_losses: [N] the equally weighted ensemble's loss by the user's `objective.loss`, if any.
        origins: Each member's kind and fitted weight, unless all are equal networks.
    """

    kind: Kind
    members: list[str]
    names: list[Any]
    labels: np.ndarray
    rows: np.ndarray
    blocks: Callable[[], Iterator[np.ndarray]]
    split: Split = "test"
    weight_norms: list[float] | None = None
    l2: float | None = None
    provenance: Provenance = field(default_factory=Provenance)
    input_distances: np.ndarray | None = None
    target: str | None = None
    sample_weights: np.ndarray | None = None
    class_weights: np.ndarray | None = None
    own_losses: np.ndarray | None = None
    origins: list[Origin] | None = None

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def examples(self) -> int:
        return len(self.labels)

    @property
    def task_class(self) -> Task:
        return task_of(self.kind)

    @property
    def task(self) -> str:
        return self.task_class.name

    @property
    def uniform(self) -> Predictor:
        """The equally weighted average or, where only votes are known, their vote."""
        return replace(Predictor.uniform(self.task, self.size), rule=self.task_class.rules[0])

    def origin(self, member: int) -> Origin:
        return Origin() if self.origins is None else self.origins[member]

    @property
    def fitted_weights(self) -> tuple[float, ...] | None:
        """Those that training fitted on validation, as it does for a run with trees."""
        return default_weights([each.weight for each in self.origins or ()])

    @property
    def default_name(self) -> str:
        return "uniform" if self.fitted_weights is None else "weighted"

    @property
    def default(self) -> Predictor:
        """What "the ensemble" means in every figure, and what `predict` uses unless told."""
        return replace(self.uniform, weights=self.fitted_weights or self.uniform.weights)

    @property
    def is_binary(self) -> bool:
        """Whether these are probabilities of two classes."""
        task = self.task_class
        return task.has_classes and task.has_probabilities and len(self.names) == 2

    @property
    def width(self) -> int:
        return self.task_class.width(self.names)

    @property
    def no_guarantee(self) -> str | None:
        """Why nothing measured on these examples is guaranteed for new data, if it is not."""
        return self.provenance.why_not_a_sample(self.split)

    # Callers of `read_predictions` find these four under the names that the file gives them.
    @property
    def grouped(self) -> bool:
        return self.provenance.grouped

    @property
    def ordered(self) -> bool:
        return self.provenance.ordered

    @property
    def not_held_out(self) -> str | None:
        return self.provenance.not_held_out

    @property
    def input_ids(self) -> np.ndarray | None:
        return self.provenance.input_ids

    def example_weights(self) -> np.ndarray | None:
        """[N] sample weights times class weights, with a mean of 1. None if there are neither."""
        weights = self.sample_weights
        if self.class_weights is not None:
            by_class = self.class_weights[self.labels]
            weights = by_class if weights is None else weights * by_class
        return None if weights is None else weights / weights.mean()

    def chunks(self, most: int = CHUNK_VALUES) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields (which examples, their outputs) in order, at `most` so many at a time."""
        step = max(1, min(most, CHUNK_VALUES // (self.size * self.width)))
        done = 0
        for block in self.blocks():
            for start in range(0, block.shape[1], step):
                chunk = block[:, start : start + step]
                yield slice(done, done + chunk.shape[1]), chunk
                done += chunk.shape[1]

    def first_members(self, count: int) -> "Predictions":
        def blocks() -> Iterator[np.ndarray]:
            return (block[:count] for block in self.blocks())

        members, origins = self.members[:count], self.origins and self.origins[:count]
        return replace(self, members=members, origins=origins, blocks=blocks, weight_norms=None)

    def outputs(self) -> np.ndarray:
        """All outputs as one array: [M, N, width] or, for votes, [M, N]."""
        blocks = list(self.blocks())
        if not blocks:
            return np.empty((self.size, 0, *(() if self.kind == "votes" else (self.width,))))
        return np.concatenate(blocks, axis=1)

    def __repr__(self) -> str:
        return f"Predictions({self.kind}, {self.size} members, {self.examples} {self.split} rows)"
