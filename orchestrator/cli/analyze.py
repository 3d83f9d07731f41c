"""`ensemblage analyze`, and the flags that `evaluate` shares with it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from analysis.io.errors import InputError
from analysis.io.run_folder import REPORT_FILE, is_sweep

if TYPE_CHECKING:
    from analysis.result import Analysis

AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write the HTML report here.")]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="The true labels, if they are in a file of their own.")
]
Delta = Annotated[float, Option(help="The chance that a certificate fails.")]
TargetRange = Annotated[
    tuple[float, float] | None,
    Option("--range", metavar="LOW HIGH", help="Known limits of the target; certifies regression."),
]
Floor = Annotated[
    float | None,
    Option(help="Least class probability when certifying cross-entropy (0.01/classes)."),
]
Tolerance = Annotated[
    float | None, Option(help="Fraction by which the subset's loss may exceed the whole's (0.01).")
]
Weights = Annotated[
    str | None, Option(metavar="W1,W2,...", help="Also analyse at these member weights.")
]
Coverage = Annotated[float, Option(help="The level of intervals or sets to report on.")]
Abstain = Annotated[float, Option(help="The fraction of inputs to abstain on, to report on.")]
Metric = Annotated[
    str | None, Option(help="Fit the thresholds for f1, balanced_accuracy or accuracy.")
]
Costs = Annotated[
    tuple[float, float] | None,
    Option(metavar="FP FN", help="Or for these costs of a false alarm and a miss."),
]
Positive = Annotated[
    str | None, Option(metavar="LABEL", help="The class to find; by default the second.")
]
By = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Figures for each segment of this column. Repeatable."),
]
NotIndependent = Annotated[
    bool,
    Option("--not-independent", help="The rows come in groups or in time order: certify nothing."),
]
TrackingUri = Annotated[
    str | None, Option(metavar="URI", help="The MLflow store of runs:/ID and models:/NAME/VERSION.")
]


def analyze(
    source: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="A run or sweep, runs:/ID, a .parquet or .npz file, or a CSV or .npy per member. "
            "Several runs are compared, and analysed as one ensemble.",
            show_default=False,
        ),
    ],
    split: Annotated[
        str, Option(help="train, validation or test. Only test is certified.")
    ] = "test",
    as_json: AsJson = False,
    report: Report = None,
    save: Annotated[
        bool, Option("--save", help="Rewrite the run folder's analysis.json and report.html.")
    ] = False,
    labels: Labels = None,
    kind: Annotated[
        str | None, Option(help="probs, logits, log_probs, votes, values, gaussian or multilabel.")
    ] = None,
    validation: Annotated[
        Path | None,
        Option(metavar="SOURCE", help="Other predictions, to fit weights and subset on."),
    ] = None,
    delta: Delta = 0.05,
    target_range: TargetRange = None,
    floor: Floor = None,
    tolerance: Tolerance = None,
    weights: Weights = None,
    coverage: Coverage = 0.9,
    abstain: Abstain = 0.1,
    metric: Metric = None,
    costs: Costs = None,
    positive: Positive = None,
    not_independent: NotIndependent = False,
    by: By = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Decompose, certify and explain an ensemble from its stored predictions, or compare runs."""
    check_report(report)
    options: dict[str, Any] = {
        "labels": labels,
        "kind": kind,
        "validation": validation,
        "delta": delta,
        "target_range": target_range,
        "floor": floor,
        "tolerance": tolerance,
        "weights": parse_weights(weights),
        "coverage": coverage,
        "abstain": abstain,
        "metric": metric,
        "costs": costs,
        "positive": positive,
        "not_independent": not_independent,
        "by": by or (),
        "tracking_uri": tracking_uri,
    }

    from analysis import api

    folder = Path(source[0]).expanduser()
    if len(source) == 1 and is_sweep(folder):
        result = api.analyze(folder, split, **options)
        if save or (report is None and not (folder / REPORT_FILE).exists()):
            result.save(folder)
            print(f"Report: {folder / REPORT_FILE}", file=sys.stderr)
    elif not save:
        result = api.analyze(source[0] if len(source) == 1 else source, split, **options)
    elif len(source) == 1 and split == "test":
        result = api.analyze_run(source[0], **options)
    else:
        raise InputError("--save takes one run folder, and no --split.")
    show(result, as_json, report)


def check_report(report: Path | None) -> None:
    if report is not None and report.exists() and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report would overwrite {report}. Give it a name ending in .html.")


def parse_weights(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--weights is {text!r}, but should be numbers like 2,1,1.") from None


def show(result: "Analysis", as_json: bool, report: Path | None) -> None:
    from analysis.sweep.api import SweepAnalysis
    from orchestrator.cli.summary import print_analysis, print_warnings
    from orchestrator.cli.sweep_summary import print_verdict

    if as_json:
        print(result.to_json())
        print_warnings(result)
    elif isinstance(result, SweepAnalysis):
        print_verdict(result)
    else:
        print_analysis(result)
    if report is not None:
        print(f"Report: {result.write_report(report)}", file=sys.stderr)
