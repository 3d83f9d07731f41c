"""`ensemblage train`."""

from typing import Annotated

import typer

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or a shipped config: quickstart, ...")
]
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
    config: ConfigArgument,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    verbose: Verbose = False,
) -> None:
    """Train an ensemble, then print how good it is and why."""
    from orchestrator.config.files import parse_overrides, split_arguments
    from orchestrator.machine import keep_freed_memory
    from orchestrator.train import train

    keep_freed_memory()
    source, words = split_arguments(config, overrides or [])
    result = train(source, parse_overrides(words), out=out, resume=resume, verbose=verbose)

    from analysis.io.text import printable_lines
    from orchestrator.cli.summary import print_analysis

    print_analysis(result.analysis, brief=True)
    print(printable_lines(f"Report: {result.folder.partition('?')[0].rstrip('/')}/report.html"))
