"""`ensemblage train`."""

from typing import Annotated

import typer

_CONFIG = typer.Argument(metavar="CONFIG", help="A YAML file, or a shipped config: quickstart, ...")
ConfigArgument = Annotated[str, _CONFIG]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Config values, as in ensemble.size=8."),
]
Out = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Folder or URI for the results; by default under runs/."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue what is in --out.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show what Ray and MLflow print.")]


def train(
    config: Annotated[str | None, _CONFIG] = None,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    verbose: Verbose = False,
    start_from: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="RUN", help="Start from this run's members, preprocessing and config."
        ),
    ] = None,
) -> None:
    """Train an ensemble, then print how good it is and why."""
    from orchestrator.config.files import parse_overrides, split_arguments
    from orchestrator.machine import keep_freed_memory
    from orchestrator.train import train

    if config is None and start_from is None:
        raise typer.BadParameter("Give a config, key=value pairs, or --from RUN.")
    keep_freed_memory()
    source, words = ({}, []) if config is None else split_arguments(config, overrides or [])
    result = train(
        source,
        parse_overrides(words),
        out=out,
        resume=resume,
        verbose=verbose,
        start_from=start_from,
    )

    from analysis.io.text import printable_lines
    from orchestrator.cli.summary import print_analysis

    print_analysis(result.analysis, brief=True)
    print(printable_lines(f"Report: {result.folder.partition('?')[0].rstrip('/')}/report.html"))
