"""`ensemblage evaluate`."""

from typing import Annotated

import typer

from analysis.io.errors import InputError
from orchestrator.cli import analyze as flags
from orchestrator.cli.predict import Device, TrustCode, showing_warnings


def evaluate(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="A run's or sweep's folder or URI, runs:/ID or models:/NAME/VERSION. Several are "
            "compared on the same rows.",
            show_default=False,
        ),
    ],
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
    not_independent: flags.NotIndependent = False,
    by: flags.By = None,
    device: Device = "cpu",
    tracking_uri: flags.TrackingUri = None,
    trust_code: TrustCode = True,
) -> None:
    """Analyse a trained ensemble on new labelled data, and show the drift from its test result."""
    from orchestrator.storage import fetching

    flags.check_report(report)
    if save and (len(runs) > 1 or fetching.is_remote(runs[0])):
        raise InputError("--save takes one run's folder.")
    # Before torch's import.
    folders = [fetching.find_run(run) for run in runs if not fetching.is_remote(run)]

    from analysis.api import save_analysis
    from orchestrator.evaluate import evaluate

    with showing_warnings():
        result = evaluate(
            runs,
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
            not_independent=not_independent,
            by=by or (),
            device=device,
            tracking_uri=tracking_uri,
            trust_code=trust_code,
        )
    if save:
        save_analysis(result, folders[0])
    flags.show(result, as_json, report)
