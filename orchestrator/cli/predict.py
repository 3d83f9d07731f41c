"""`ensemblage predict`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.analyze import TrackingUri

RunArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run's or sweep's folder or URI, runs:/ID or models:/NAME/VERSION."
    ),
]
Device = Annotated[str, typer.Option(help="Where the members run, such as cuda.")]
TrustCode = Annotated[
    bool, typer.Option(help="Whether to run models that are not Ensemblage's or torchvision's.")
]


def predict(
    run: RunArgument,
    inputs: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="A table, an .npy or .npz file, an image, a folder of them, or file.py:function.",
        ),
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The .csv, .tsv or .parquet file to write.")
    ],
    predictor: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="How to combine the members: uniform, or what the analysis found or certified, "
            "such as weighted, calibrated, subset, vote or threshold.",
        ),
    ] = "uniform",
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy this input column, such as an ID. Repeatable."),
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(help="Add intervals or sets that hold the truth this often, such as 0.9."),
    ] = None,
    uncertainty: Annotated[
        bool, typer.Option("--uncertainty", help="Add entropy or std, epistemic and novelty_p.")
    ] = False,
    abstain: Annotated[
        float | None,
        typer.Option(help="Mark the least certain inputs: about this fraction of ordinary ones."),
    ] = None,
    device: Device = "cpu",
    tracking_uri: TrackingUri = None,
    trust_code: TrustCode = True,
) -> None:
    """Apply a trained ensemble to new inputs."""
    from analysis.io.text import counted
    from orchestrator.progress import ConsoleReporter
    from orchestrator.storage import fetching
    from orchestrator.storage import prediction_table as writing

    writing.check_destination(out, inputs)
    if not fetching.is_remote(run):
        fetching.find_run(run)  # Answers before the slow import of torch.

    from orchestrator.predict import load

    reporter = ConsoleReporter()
    with showing_warnings():
        ensemble = load(run, device=device, tracking_uri=tracking_uri, trust_code=trust_code)
        table = ensemble.predict(
            inputs,
            predictor,
            keep=keep or (),
            coverage=coverage,
            uncertainty=uncertainty,
            abstain=abstain,
        )
    writing.write_table(table, out)
    if abstain is not None:
        from analysis.report.verdict import on_accepted_inputs

        calibration = ensemble.calibration
        accepted = on_accepted_inputs(calibration.abstaining(abstain), calibration)
        reporter.note(f"Abstained on {table['abstained'].sum():,} of {len(table):,}. {accepted}")
    reporter.note(f"Wrote {counted(len(table), 'prediction')} to {out}.")


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Prints Python's warnings as plain lines."""
    from orchestrator.progress import ConsoleReporter

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: ConsoleReporter().warn(str(message))
        yield
