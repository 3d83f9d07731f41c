"""`ensemblage explain`."""

from typing import Annotated

import typer

from orchestrator.cli import analyze as flags
from orchestrator.cli.predict import Device, RunArgument, TrustCode, showing_warnings


def explain(
    run: RunArgument,
    data: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="Labelled rows. By default the run's held-out ones."),
    ] = None,
    as_json: flags.AsJson = False,
    report: flags.Report = None,
    labels: flags.Labels = None,
    rows: Annotated[
        int | None,
        typer.Option(help="The size of the sample: by default 4,000, or 400 with a backbone."),
    ] = None,
    device: Device = "cpu",
    tracking_uri: flags.TrackingUri = None,
    trust_code: TrustCode = True,
) -> None:
    """Show how much each column matters to a model, and to its members' disagreement."""
    from orchestrator.storage import fetching

    flags.check_report(report)
    name = "Explanation" if fetching.is_remote(run) else fetching.find_run(run).resolve().name

    from analysis.io.atomic import write_text
    from analysis.report.column_tables import drivers, importance_table
    from orchestrator.cli.summary import print_table
    from orchestrator.explain import explain_ensemble
    from orchestrator.predict import load

    with showing_warnings():
        ensemble = load(run, device=device, tracking_uri=tracking_uri, trust_code=trust_code)
        found = explain_ensemble(ensemble, data, labels, rows)
    if as_json:
        print(found.to_json())
    else:
        print_table(importance_table(found))
        print(drivers(found))
    if report is not None:
        from analysis.report.explanation import explanation_page

        write_text(report, explanation_page(name, found))
