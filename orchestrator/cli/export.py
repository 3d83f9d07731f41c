"""`ensemblage export`."""

from typing import Annotated

import typer

from orchestrator.cli.analyze import TrackingUri
from orchestrator.cli.predict import RunArgument, TrustCode, showing_warnings


def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(metavar="FILE", help="Such as model.onnx.")],
    predictor: Annotated[
        str | None, typer.Option(metavar="NAME", help="How to combine the members, as for predict.")
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(help="Add intervals or sets that hold the truth this often, such as 0.9."),
    ] = None,
    per: Annotated[
        str | None, typer.Option(metavar="class", help="Make the coverage hold in each class.")
    ] = None,
    tracking_uri: TrackingUri = None,
    trust_code: TrustCode = True,
) -> None:
    """Write a trained ensemble as one ONNX file, with its preprocessing."""
    from orchestrator.storage import fetching

    if not fetching.is_remote(run):
        fetching.find_run(run)  # Before torch's import.

    from orchestrator.export import api

    with showing_warnings():
        done = api.export(
            run,
            out,
            predictor,
            coverage=coverage,
            per=per,
            tracking_uri=tracking_uri,
            trust_code=trust_code,
        )
    print(
        f"Wrote {' and '.join(map(str, done.files))}. On {done.checked_rows} made-up inputs, the "
        f"largest difference from predict is {done.difference:.1e}."
    )
