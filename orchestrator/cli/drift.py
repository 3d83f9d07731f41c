"""`ensemblage drift`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from orchestrator.cli import analyze as flags
from orchestrator.cli.predict import Device, RunArgument, TrustCode, showing_warnings


def drift(
    run: RunArgument,
    data: Annotated[
        str, typer.Argument(metavar="FILE", help="What predict takes. It needs no labels.")
    ],
    as_json: flags.AsJson = False,
    device: Device = "cpu",
    tracking_uri: flags.TrackingUri = None,
    trust_code: TrustCode = True,
) -> None:
    """Compare new inputs, and the predictions for them, with those of training."""
    from orchestrator.storage import fetching

    if not fetching.is_remote(run):
        fetching.find_run(run)  # Before torch's import.

    from analysis.report.column_tables import column_drift_table, drifted_columns
    from orchestrator.cli.summary import print_table
    from orchestrator.drift import column_drift
    from orchestrator.predict import load

    with showing_warnings():
        ensemble = load(run, device=device, tracking_uri=tracking_uri, trust_code=trust_code)
        found = column_drift(ensemble, data)
    if as_json:
        print(json.dumps({"columns": list(map(asdict, found))}, indent=1))
    else:
        print_table(column_drift_table(found))
        print(drifted_columns(found))
