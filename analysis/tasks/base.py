"""What the analysis asks of a task. Every method works on plain arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from analysis.combining import Combined, PredictorSettings, Rule
from analysis.decomposition import Decomposition
from analysis.io.errors import InputError
from analysis.wording import is_rate

LARGEST_VALUE = 1e60

Outcome = dict[str, np.ndarray]
"""Arrays over the examples: each loss that applies by its name, and what the metrics need."""

Refuse = Callable[[np.ndarray, str], None]
"""Takes [M, n, ...] booleans and a problem, and raises it for the first output that has it."""


class Scanned(NamedTuple):
    """What is kept of one chunk of outputs.

    Attributes:
        outputs: The chunk as predictors take it.
        arrays: [M, n, ...] `predictions`, `true_logs` if there is a likelihood, and statistics.
        zeros: How many true probabilities were exactly 0.
        rescaled: How many rows had to be rescaled to sum to 1.
    """

    outputs: np.ndarray
    arrays: dict[str, np.ndarray]
    zeros: int = 0
    rescaled: int = 0


@dataclass(frozen=True, eq=False)
class Pooled:
    """What the members say about each input. Arrays are [N], or [N, D] for regression.

    Attributes:
        total: The entropy, or the mixture's standard deviation. Members that give plain values
            have none, and the standard deviation among one fold's members stands here.
        epistemic: The mutual information, or the standard deviation of the members' means.
        extremity: [N] minus the log-probability of the least likely class, averaged over the
            members; 0 without probabilities.
    """

    prediction: np.ndarray
    total: np.ndarray
    epistemic: np.ndarray
    extremity: np.ndarray


def covered_shares(covered: np.ndarray) -> np.ndarray:
    """[N] the share of each example's truths, from `Task.covered`. NaN if it has none."""
    with np.errstate(invalid="ignore"):
        return (covered == 1).sum(axis=1) / (~np.isnan(covered)).sum(axis=1)


@dataclass(frozen=True)
class Task(ABC):
    """A task, for members whose outputs are of one `kind`.

    `names` are those of the classes, targets or labels. `predictions` and `true_logs` are those of
    `Scores`, for a block of n examples.
    """

    kind: str

    name: ClassVar[str]
    loss: ClassVar[str]
    """The main loss."""
    point_loss: ClassVar[str]
    """The loss on which the ensemble is compared with baselines."""
    error_loss: ClassVar[str]
    """The loss of the prediction itself, which the lead certificate and abstention bound."""
    least_loss: ClassVar[float] = 0.0
    target_range: ClassVar[tuple[float, float] | None] = None
    """Limits of the targets that are known without asking."""
    rules: ClassVar[tuple[Rule, ...]] = ("average",)
    """Those that a predictor may have. The first is the default."""
    output_dtype: ClassVar[type | None] = None
    """How outputs are stored, unless as floats of their own precision."""

    has_probabilities: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    """Whether an example's label is one index among the names, and not a number for each."""
    has_intervals: ClassVar[bool] = False
    """Whether coverage comes from intervals with a fitted scale, and not from sets of names."""
    has_label_thresholds: ClassVar[bool] = False
    """Whether each name is a decision of its own, which takes a threshold."""

    key_metrics: ClassVar[tuple[str, str]]
    noun: ClassVar[str]
    nouns: ClassVar[str]
    """What a name is, and what several are."""
    regions: ClassVar[str]
    """What `--coverage` gives, in the plural."""
    constant_guess: ClassVar[str]
    """The best prediction that ignores the input."""
    spread_unit: ClassVar[str]

    # The form of outputs and labels.

    def width(self, names: Sequence[Any]) -> int:
        """The numbers that one member gives for one example."""
        return len(names)

    def label_width(self, names: Sequence[Any]) -> int:
        return 1 if self.has_classes else len(names)

    def classes(self, names: Sequence[Any]) -> int:
        """How many probabilities sum to 1."""
        return len(names)

    @property
    def of_means(self) -> "Task":
        """The task of members that give only their means."""
        return self

    def means(self, outputs: np.ndarray) -> np.ndarray:
        """The part of [M, n, width] outputs that is an output of `of_means`."""
        return outputs

    @abstractmethod
    def stored_labels(self, labels: np.ndarray, names: Sequence[Any]) -> np.ndarray:
        """[n, label_width] labels in the type that they are stored in."""

    @abstractmethod
    def check_labels(self, labels: np.ndarray, names: Sequence[Any]) -> None:
        """Refuses finite labels that the task cannot have."""

    @abstractmethod
    def scan(
        self, chunk: np.ndarray, labels: np.ndarray, names: Sequence[Any], refuse: Refuse
    ) -> Scanned:
        """Checks a chunk of stored outputs, and keeps what the losses depend on."""

    def read(self, chunk: np.ndarray, refuse: Refuse) -> np.ndarray:
        """A chunk of stored outputs as predictors take it."""
        return chunk

    def read_new(self, outputs: np.ndarray, names: Sequence[Any], size: int) -> np.ndarray:
        """The same from the outputs that a user passes to `assess`."""
        outputs = outputs[:, :, None] if outputs.ndim == 2 else outputs
        width = self.width(names)
        if outputs.ndim != 3 or outputs.shape[::2] != (size, width) or np.isnan(outputs).any():
            raise InputError(
                f"Expected outputs of shape [{size} members, examples, {width}], with no "
                f"NaN or unknown class, but got {list(outputs.shape)}."
            )
        return outputs

    def output_unit(self, labels: np.ndarray) -> float:
        """The size that the members' rounding errors are relative to."""
        return 1.0

    # Predictions and their losses.

    @property
    def compared_losses(self) -> dict[str, str]:
        """What two ensembles are compared on: the main `loss`, and any rate of `error`."""
        error = {"error": self.error_loss} if is_rate(self.error_loss) else {}
        return {"loss": self.loss} | error

    @abstractmethod
    def combine(self, predictor: PredictorSettings, outputs: np.ndarray) -> Combined:
        """Combines [M, N, width] outputs, in float64."""

    @abstractmethod
    def member_values(self, outputs: np.ndarray) -> np.ndarray:
        """[M, n, K] each member's probability or value for each name."""

    @abstractmethod
    def point_losses(self, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[n] the point loss of [n, K] such values."""

    def errors(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Whether each member is wrong, or by how much."""
        return predictions != labels

    @abstractmethod
    def decompose(
        self,
        predictions: np.ndarray,
        true_logs: np.ndarray,
        labels: np.ndarray,
        rho: np.ndarray,
        weights: np.ndarray | None,
    ) -> dict[str, Decomposition]:
        """Every loss that applies, the main one first. [n] `weights` are the examples'."""

    @abstractmethod
    def constant_loss(self, labels: np.ndarray, loss: str) -> float:
        """The loss of the best prediction that ignores the input."""

    def needs_outputs(self, predictor: PredictorSettings) -> bool:
        """Whether its outcome comes from `outcomes_of_outputs`, and not `outcome_of_scores`."""
        return self.has_probabilities and predictor.rule == "average"

    def outcome_of_scores(
        self,
        predictor: PredictorSettings,
        predictions: np.ndarray,
        true_logs: np.ndarray,
        labels: np.ndarray,
    ) -> Outcome:
        raise NotImplementedError(f"Outcomes of {self.kind} need the outputs.")

    def outcomes_of_outputs(
        self,
        predictor: PredictorSettings,
        outputs: np.ndarray,
        labels: np.ndarray,
        variants: Iterable[tuple[float, bool]],
    ) -> Iterator[Outcome]:
        """One for each (floor, whether it is to be ranked), which share the rest of the work."""
        raise NotImplementedError(f"Outcomes of {self.kind} need only the scores.")

    @abstractmethod
    def member_outcome(self, predictions: np.ndarray, labels: np.ndarray) -> Outcome:
        """What one member's outcome needs beside its statistics and its likelihood."""

    def distributions(
        self, predictor: PredictorSettings, outputs: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """[K, classes] pooled log-probabilities and their [K] true classes, for a temperature."""
        raise NotImplementedError(f"There is no temperature for {self.kind}.")

    # Metrics.

    @abstractmethod
    def summarise(self, outcome: Outcome) -> dict[str, Any]:
        """The metrics that need no labels."""

    @abstractmethod
    def metrics(self, outcome: Outcome, labels: np.ndarray, positive: int) -> dict[str, Any]:
        """Those of `summarise`, and those that are no means over examples."""

    @abstractmethod
    def weighted_metrics(
        self, outcome: Outcome, mean: Callable[[np.ndarray], float]
    ) -> dict[str, float]:
        """Those of the prediction itself, given the weighted `mean` over examples."""

    def curves(
        self, outcome: Outcome, labels: np.ndarray, names: Sequence[Any], positive: int
    ) -> dict[str, Any]:
        """The fields of `Metrics` that only this task has."""
        return {}

    def sweep_figures(self, losses: dict[str, Decomposition], error: float) -> dict[str, float]:
        """What a sweep lists beside the main loss. `error` is the mean of the `error_loss`."""
        return {}

    @abstractmethod
    def compared(
        self, outcome: Outcome, labels: np.ndarray, rows: np.ndarray, positive: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """A prediction and its truth for each of the `rows`, whose difference is the bias."""

    def unseen_names(self, labels: np.ndarray, names: Sequence[Any]) -> list[Any]:
        """Those that no example has."""
        return []

    # Uncertainty.

    @abstractmethod
    def pool(
        self, outputs: np.ndarray, weights: np.ndarray, classes: int, fold_size: int
    ) -> tuple[Pooled, np.ndarray | None]:
        """Also returns the [N, K] pooled log-probability of each name, where there are sets."""

    @abstractmethod
    def conformal_scores(
        self, pooled: Pooled, log_probs: np.ndarray | None, labels: np.ndarray
    ) -> np.ndarray:
        """[N, D] how far each truth is from the prediction. NaN where none is to be covered."""

    def scores_of_names(self, labels: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """[N, D] which of those scores are of the classes or labels at these positions."""
        raise NotImplementedError(f"There are no sets of {self.kind}.")

    def calibration_scores(self, scores: np.ndarray) -> np.ndarray:
        """From those of n examples, the [n', D'] scores whose conformal quantiles are stored."""
        return scores

    def scores_by_name(
        self, scores: np.ndarray, labels: np.ndarray, count: int
    ) -> Iterator[np.ndarray]:
        """For each of `count` names, the [n, 1] of such [N, D] values that are about it."""
        raise NotImplementedError(f"There are no sets of {self.kind}.")

    @abstractmethod
    def covered(self, assessed: dict[str, np.ndarray], labels: np.ndarray) -> np.ndarray:
        """[N, D] 1 where the columns of `assess` cover a truth, else 0; NaN where none is."""

    # Words.

    @abstractmethod
    def subject(self, names: Sequence[Any], target: str | None) -> str:
        """What is predicted."""

    @abstractmethod
    def compared_name(self, names: Sequence[Any], positive: int) -> str | None:
        """What the pair of `compared` is, if there is one."""

    @abstractmethod
    def disagreement_text(self, amount: float) -> str:
        """A sentence on how much two members differ."""

    def size_text(self, size: list[float]) -> str:
        """How large the sets or intervals were."""
        return f"held {size[0]:.2f} {self.nouns} on average"

    def size_headings(self, names: Sequence[Any]) -> list[str]:
        return [f"mean {self.nouns}"]

    def coverage_text(self, share: str, basis: str) -> str:
        """What the sets or intervals covered."""
        return f"{share} of {basis}"

    def outline(self, size: int, names: Sequence[Any]) -> str:
        """What two sets of predictions must share to come from one ensemble."""
        return f"{size} members and {len(names)} {self.nouns}"
