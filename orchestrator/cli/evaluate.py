"""`ensemblage evaluate`."""

from typing import Annotated

import typer

from analysis.io.errors import InputError
from orchestrator.cli import analyze as flags
from orchestrator.cli.predict import Device, RunArgument, TrustCode, showing_warnings


def evaluate(
    run: RunArgument,
    data: Annotated[
        str, typer.Argument(metavar="FILE", help="What predict takes, with the true labels.")
    ],
    as_json: flags.AsJson = False,
    report: flags.Report = None,
    save: Annotated[
        bool,
        typer.Option(
            "--save", help="Replace the run's analysis, so that predict is calibrated on this data."
        ),
    ] = False,
    labels: flags.Labels = None,
    delta: flags.Delta = 0.05,
    target_range: flags.TargetRange = None,
    floor: flags.Floor = None,
    tolerance: flags.Tolerance = None,
    weights: flags.Weights = None,
    coverage: flags.Coverage = 0.9,
    abstain: flags.Abstain = 0.1,
    metric: flags.Metric = None,
    costs: flags.Costs = None,
    positive: flags.Positive = None,
    device: Device = "cpu",
    tracking_uri: flags.TrackingUri = None,
    trust_code: TrustCode = True,
) -> None:
    """Analyse a trained ensemble on new labelled data, and show the drift from its test result."""
    from orchestrator.storage import fetching

    flags.check_report(report)
    if save and fetching.is_remote(run):
        raise InputError("--save takes a run's folder.")
    folder = None if fetching.is_remote(run) else fetching.find_run(run)  # Before torch's import.

    from analysis.api import save_analysis
    from orchestrator.evaluate import evaluate

    with showing_warnings():
        result = evaluate(
            run,
            data,
            labels=labels,
            delta=delta,
            target_range=target_range,
            floor=floor,
            tolerance=tolerance,
            weights=flags.parse_weights(weights),
            coverage=coverage,
            abstain=abstain,
            metric=metric,
            costs=costs,
            positive=positive,
            device=device,
            tracking_uri=tracking_uri,
            trust_code=trust_code,
        )
    if save and folder is not None:
        save_analysis(result, folder)
    flags.show(result, as_json, report)
