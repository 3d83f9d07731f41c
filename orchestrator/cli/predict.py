"""`ensemblage predict`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
        str,
        typer.Option(
            metavar="PLACE",
            help="A .csv, .tsv or .parquet file, or a folder for Parquet parts; or a URI of one.",
        ),
    ],
    predictor: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="How to combine the members: uniform, or what the analysis found or certified, "
            "such as weighted, calibrated, subset, vote or threshold. Default: weighted for a run "
            "with trees, else uniform.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy this input column, such as an ID. Repeatable."),
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(help="Add intervals or sets that hold the truth this often, such as 0.9."),
    ] = None,
    per: Annotated[
        str | None,
        typer.Option(
            metavar="class|COLUMN", help="Make the coverage hold in each class or segment."
        ),
    ] = None,
    reasons: Annotated[
        int | None,
        typer.Option(metavar="K", help="Add the K columns that moved each prediction most."),
    ] = None,
    uncertainty: Annotated[
        bool, typer.Option("--uncertainty", help="Add entropy or std, epistemic and novelty_p.")
    ] = False,
    abstain: Annotated[
        float | None,
        typer.Option(help="Mark the least certain inputs: about this fraction of ordinary ones."),
    ] = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=0, help="Predict in so many processes, on Ray Data.")
    ] = 0,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="The Ray cluster of the workers; else RAY_ADDRESS, or here."
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish the folder --out, keeping the parts it has.")
    ] = False,
    device: Device = "cpu",
    tracking_uri: TrackingUri = None,
    trust_code: TrustCode = True,
) -> None:
    """Apply a trained ensemble to new inputs."""
    from analysis.io.redaction import redact
    from analysis.io.text import counted
    from orchestrator.cluster.jobs.missing_data import naming_the_cluster
    from orchestrator.interrupts import Interrupts
    from orchestrator.machine import keep_freed_memory
    from orchestrator.progress import ConsoleReporter
    from orchestrator.storage import fetching
    from orchestrator.storage.prediction_table import check_destination

    # These answer before the slow import of torch.
    check_destination(out, inputs, resume)
    if not fetching.is_remote(run):
        with naming_the_cluster():
            fetching.find_run(run)

    from orchestrator.predict import load
    from orchestrator.predict.chunks import Request
    from orchestrator.predict.streaming import Execution

    keep_freed_memory()
    reporter = ConsoleReporter()
    request = Request(
        predictor=predictor,
        keep=keep or (),
        coverage=coverage,
        uncertainty=uncertainty,
        abstain=abstain,
        per=per,
        reasons=reasons,
    )
    with showing_warnings(), Interrupts().handled():
        here = "cpu" if workers else device
        ensemble = load(run, device=here, tracking_uri=tracking_uri, trust_code=trust_code)
        written = ensemble.run(inputs, request, Execution(out, resume, workers, address, device))
    if abstain is not None:
        from analysis.report.verdict import on_accepted_inputs

        calibration, predicted = ensemble.calibration, written.rows - written.resumed
        accepted = on_accepted_inputs(calibration.abstaining(abstain), calibration)
        reporter.note(f"Abstained on {written.abstained:,} of {predicted:,}. {accepted}")
    earlier = f" An earlier attempt had made {written.resumed:,}." if written.resumed else ""
    reporter.note(f"Wrote {counted(written.rows, 'prediction')} to {redact(written.out)}.{earlier}")


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Prints Python's warnings as plain lines."""
    from orchestrator.progress import ConsoleReporter

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: ConsoleReporter().warn(str(message))
        yield
