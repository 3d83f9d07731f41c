"""The typed results of analysing one ensemble, and their JSON form (docs/analysis.md)."""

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
from analysis.posthoc.threshold import Threshold
from analysis.predictor import ANALYSIS_FORMAT, Predictor
from analysis.segments.api import ClassCoverage
from analysis.segments.figures import Segment
from analysis.segments.search import Search
from analysis.uncertainty.calibrating import Uncertainty
from analysis.uncertainty.calibration import Calibration
from analysis.weighted import WeightedFigures


@dataclass(frozen=True)
class Pairwise:
    diversity: list[list[float]]
    disagreement: list[list[float]]


@dataclass(frozen=True)
class TrainingExpression:
    """The paper's PAC-Bayes expression by loss, with the L2 penalty as its `complexity`."""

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
    """Every figure of an analysis. The fields are named as the JSON keys."""

    name: str
    task: str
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

    @property
    def main(self) -> Decomposition:
        """The decomposition of the main loss."""
        return self.losses[self.loss]

    @property
    def point_loss(self) -> str:
        """The loss on which the ensemble is compared with the baselines."""
        return "squared" if self.task == "regression" else self.loss

    @property
    def fitted_on(self) -> str:
        """The examples that decisions were fitted on, in words."""
        if self.decisions is None or self.decisions.fitted_on == "fifth":
            return "a fifth of the examples"
        return "validation" if self.folds == 1 else "the out-of-fold predictions"


def to_json(results: Results) -> dict[str, Any]:
    values = _plain(results)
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
