"""The typed results of analysing one ensemble, and their JSON form."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from analysis.bounds.certificates import Certificates
from analysis.comparison import Baseline, ComparedRun
from analysis.decomposition import Decomposition
from analysis.drift import Drift
from analysis.intervals import Difference
from analysis.metrics import Metrics
from analysis.origins import Origin
from analysis.posthoc.fitting import Decisions
from analysis.posthoc.subsets import SizeCurve
from analysis.posthoc.threshold import LabelThresholds, Threshold
from analysis.predictor import ANALYSIS_FORMAT, Predictor
from analysis.segments.api import ClassCoverage
from analysis.segments.figures import Segment
from analysis.segments.search import Search
from analysis.tasks.base import Task
from analysis.uncertainty.calibrating import Uncertainty
from analysis.uncertainty.calibration import Calibration
from analysis.weighted import WeightedFigures


@dataclass(frozen=True)
class Pairwise:
    """For each pair of members.

    Attributes:
        disagreement: The fraction of examples on which they name different classes, or the root
            mean square of their difference.
    """

    diversity: list[list[float]]
    disagreement: list[list[float]]


@dataclass(frozen=True)
class TrainingExpression:
    """The paper's PAC-Bayes expression by loss, with the L2 penalty as its `complexity`.

    It is `alpha * (mean member loss - diversity + l2/2 * mean |theta_i|^2)` on train. The penalty
    stands in for 2 KL / n, as a Gaussian prior of variance `2 / (n * l2)` suggests; for regression
    it is multiplied by the target's variance. It is no guarantee: the KL from trained weights to a
    continuous prior is infinite, and the theorem has a further term that depends on the unknown
    distribution.
    """

    complexity: float
    values: dict[str, float]
    is_guarantee: bool = False


@dataclass(frozen=True)
class TrainResults:
    examples: int
    losses: dict[str, Decomposition]
    pac_bayes_expression: TrainingExpression | None


@dataclass(frozen=True)
class Results:
    """Every figure of an analysis. A key that does not apply is null or empty.

    JSON keys:
        format, name, task, kind, split, size, examples, members: What was analysed.
        names, target: The classes or targets, and the predicted column if it is known.
        folds, periods: 1 without folds; the first and last date of each split, if they go by time.
        origins: Each member's kind and weight.
        loss: The main loss: `cross_entropy`, `zero_one`, `squared` or, for Gaussian members, `nll`.
            Squared loss is averaged over the targets; tables and charts show its root.
        losses: By loss, at the default predictor's weights. `zero_one` is the hard vote, and
            `hamming` that on each of several labels, whose losses are means over the labels.
        losses_at: The same at the `weighted` and the `given` weights.
        example_weighted: The figures under the sample and class weights.
        own_loss: The ensemble's loss by your own `objective.loss`.
        against_best_member: The ensemble minus its best member. That is picked on the same
            examples, which favours it.
        against_trees: The ensemble minus each kind of trees alone.
        baselines, runs: By name, each baseline and each compared run.
        certificates: The bounds, as `NAME.VARIANT`. Variants are `uniform`, `optimized`, `given`,
            `weighted`, `calibrated` and `subset`.
        certificate_details: A Certificate for each.
        lead_certificate, best_certificate: The one fixed beforehand, and the least after the union
            bound.
        delta, certificates_withheld, certificates_assume: The chance of failure; why there is no
            lead certificate; what could not be checked.
        repeats: The Repeats among the test rows.
        predictors, default_predictor: By name, and the name of the one that "the ensemble" means.
        decisions: Weights, temperature and subset.
        metrics, pairwise: Pairwise figures are [M, M].
        leave_one_out: How much the loss rises without each member, on the analysed examples.
            Choosing members by it voids the certificates: use `decisions.leave_one_out`.
        size_curve: Loss against size.
        threshold, uncertainty: For two classes; how intervals, sets and abstention do.
        label_thresholds: Only for several labels: the threshold of each.
        calibration: What `predict` needs for uncertainty. Null on train.
        segments, worse_segments, class_coverage: Those of `--by`; those found unasked; by class.
        drift: From `evaluate`.
        train: The losses on train, and the paper's expression, which is no guarantee.
        options: Those that `--save` keeps.
        zero_probabilities: How many true classes got the probability 0.
        warnings: The `code` and `message` of each.
        verdict: Sentences by subject: `runs`, `union`, `drift`, `baselines`, `segments`, `weights`,
            `risk`, `threshold`, `coverage`, `abstention`, `trees`, `gain` and `members`.
    """

    name: str
    task: Task
    kind: str
    split: str
    size: int
    examples: int
    members: list[str]
    origins: list[Origin]
    folds: int
    names: list[Any]
    target: str | None
    loss: str
    losses: dict[str, Decomposition]
    losses_at: dict[str, dict[str, Decomposition]]
    against_best_member: Difference
    against_trees: dict[str, Difference]
    delta: float
    certificates: Certificates
    predictors: dict[str, Predictor]
    default_predictor: str
    decisions: Decisions | None
    metrics: Metrics
    baselines: dict[str, Baseline]
    runs: dict[str, ComparedRun]
    leave_one_out: list[float] | None
    size_curve: SizeCurve
    pairwise: Pairwise
    train: TrainResults | None
    zero_probabilities: int
    threshold: Threshold | None
    uncertainty: Uncertainty | None
    calibration: Calibration | None
    drift: Drift | None
    options: dict[str, Any]
    example_weighted: WeightedFigures | None
    own_loss: float | None
    positive: int
    segments: dict[str, list[Segment]]
    worse_segments: Search | None
    class_coverage: list[ClassCoverage]
    periods: dict[str, list[str]]
    label_thresholds: LabelThresholds | None = None

    @property
    def main(self) -> Decomposition:
        """The decomposition of the main loss."""
        return self.losses[self.loss]

    @property
    def point_loss(self) -> str:
        """The loss on which the ensemble is compared with the baselines."""
        return self.task.point_loss

    @property
    def fitted_on(self) -> str:
        """The examples that decisions were fitted on, in words."""
        if self.decisions is None or self.decisions.fitted_on == "fifth":
            return "a fifth of the examples"
        return "validation" if self.folds == 1 else "the out-of-fold predictions"


def to_json(results: Results) -> dict[str, Any]:
    values = _plain(results) | {"task": results.task.name}
    del values["positive"]  # A position among the names; the JSON has the name, under `threshold`.
    return {"format": ANALYSIS_FORMAT} | values | values["certificates"]


def _plain(value: Any) -> Any:
    """Dicts and lists. A field whose default is None is left out while it is None."""
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif is_dataclass(value):
        pairs = ((each, getattr(value, each.name)) for each in fields(value))
        value = {f.name: held for f, held in pairs if held is not None or f.default is not None}
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value
