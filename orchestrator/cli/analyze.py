"""`ensemblage analyze`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from analysis.io.errors import InputError
from analysis.io.run_folder import REPORT_FILE, is_sweep


def analyze(
    source: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="A run or sweep, runs:/ID, a .parquet or .npz file, or a CSV or .npy per member.",
            show_default=False,
        ),
    ],
    split: Annotated[
        str, typer.Option(help="train, validation or test. Only test is certified.")
    ] = "test",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the HTML report here.")
    ] = None,
    save: Annotated[
        bool, typer.Option("--save", help="Rewrite the run folder's analysis.json and report.html.")
    ] = False,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The true labels, for per-member files.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(help="probs, logits, log_probs, votes, values or gaussian."),
    ] = None,
    validation: Annotated[
        Path | None,
        typer.Option(metavar="SOURCE", help="Other predictions, to fit weights and subset on."),
    ] = None,
    delta: Annotated[float, typer.Option(help="The chance that a certificate fails.")] = 0.05,
    target_range: Annotated[
        tuple[float, float] | None,
        typer.Option(
            "--range", metavar="LOW HIGH", help="Known limits of the target; certifies regression."
        ),
    ] = None,
    floor: Annotated[
        float | None,
        typer.Option(help="Least class probability when certifying cross-entropy (0.01/classes)."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(help="Fraction by which the subset's loss may exceed the whole's.")
    ] = 0.01,
    weights: Annotated[
        str | None, typer.Option(metavar="W1,W2,...", help="Also analyse at these member weights.")
    ] = None,
    coverage: Annotated[
        float, typer.Option(help="The level of intervals or sets to report on.")
    ] = 0.9,
    abstain: Annotated[
        float, typer.Option(help="The fraction of inputs to abstain on, to report on.")
    ] = 0.1,
    metric: Annotated[
        str | None,
        typer.Option(help="Fit a binary threshold for f1, balanced_accuracy or accuracy."),
    ] = None,
    costs: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="FP FN", help="Or for these costs of a false alarm and a miss."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The class to find; by default the second.")
    ] = None,
    tracking_uri: Annotated[
        str | None, typer.Option(metavar="URI", help="The MLflow store that holds runs:/ID.")
    ] = None,
) -> None:
    """Decompose, certify and explain an ensemble from its stored predictions."""
    if report is not None and report.exists() and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report would overwrite {report}. Give it a name ending in .html.")
    options: dict[str, Any] = {
        "labels": labels,
        "kind": kind,
        "validation": validation,
        "delta": delta,
        "target_range": target_range,
        "floor": floor,
        "tolerance": tolerance,
        "weights": _parse_weights(weights),
        "coverage": coverage,
        "abstain": abstain,
        "metric": metric,
        "costs": costs,
        "positive": positive,
        "tracking_uri": tracking_uri,
    }

    from analysis import api
    from analysis.sweep.api import SweepAnalysis
    from orchestrator.cli.summary import print_analysis, print_warnings
    from orchestrator.cli.sweep_summary import print_verdict

    folder = Path(source[0]).expanduser()
    if len(source) == 1 and is_sweep(folder):
        result = api.analyze(folder, split, **options)
        assert isinstance(result, SweepAnalysis)
        if save or (report is None and not (folder / REPORT_FILE).exists()):
            result.save(folder)
            print(f"Report: {folder / REPORT_FILE}", file=sys.stderr)
    elif not save:
        result = api.analyze(source[0] if len(source) == 1 else source, split, **options)
    elif len(source) == 1 and split == "test":
        result = api.analyze_run(source[0], **options)
    else:
        raise InputError("--save takes one run folder, and no --split.")
    if as_json:
        print(result.to_json())
        print_warnings(result)
    elif isinstance(result, SweepAnalysis):
        print_verdict(result)
    else:
        print_analysis(result)
    if report is not None:
        print(f"Report: {result.write_report(report)}", file=sys.stderr)


def _parse_weights(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--weights is {text!r}, but should be numbers like 2,1,1.") from None
