"""The `ensemblage` command. Exit status: 0 done, 2 the input is wrong, 1 the run failed."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

from analysis.io.errors import InputError
from analysis.io.redaction import redact
from analysis.io.temporary import FULL_DISK
from orchestrator.cli.analyze import analyze
from orchestrator.cli.cache import cache
from orchestrator.cli.drift import drift
from orchestrator.cli.evaluate import evaluate
from orchestrator.cli.explain import explain
from orchestrator.cli.export import export
from orchestrator.cli.predict import predict
from orchestrator.cli.submit import logs, status, stop, submit
from orchestrator.cli.sweep import sweep
from orchestrator.cli.train import train
from orchestrator.cli.upload import upload
from orchestrator.errors import ConfigError, RunError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from orchestrator.machine import version_of

        print(f"ensemblage {version_of('ensemblage')}")
        raise typer.Exit


@app.callback()
def ensemblage(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train neural-network ensembles on Ray, and learn how good they are and why."""


def _with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except (ConfigError, InputError) as error:
            _fail(error, 2)
        except RunError as error:
            _fail(error, 1)
        except OSError as error:
            if error.errno not in FULL_DISK:
                raise
            _fail(RunError(f"A disk is full, perhaps that of TMPDIR: {error}"), 1)
        except KeyboardInterrupt as interrupt:
            raise typer.Exit(getattr(interrupt, "exit_status", 130)) from None

    return run


def _fail(error: Exception, exit_status: int) -> NoReturn:
    from analysis.io.text import printable_lines

    print(printable_lines(redact(f"Error: {error}")), file=sys.stderr)
    raise typer.Exit(exit_status)


_ON_MODELS = (train, sweep, analyze, evaluate, explain, drift, predict, export)
_ON_JOBS_AND_STORES = (submit, status, logs, stop, upload, cache)
for _command in (*_ON_MODELS, *_ON_JOBS_AND_STORES):
    app.command()(_with_exit_status(_command))
