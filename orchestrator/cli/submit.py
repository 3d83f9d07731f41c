"""`ensemblage submit`, and `status`, `logs` and `stop` for its jobs."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from orchestrator.errors import ConfigError

if TYPE_CHECKING:
    from orchestrator.cluster.jobs.client import JobServer

DashboardOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="The cluster's dashboard, as in http://HEAD:8265; else RAY_ADDRESS."
    ),
]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The id that submit printed.")]


def submit(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(metavar="-- train|sweep|predict ...", help="The command to run there."),
    ],
    address: DashboardOption = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's id and return at once.")
    ] = False,
    include: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Also upload a file or folder that your code reads."),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=VALUE]",
            help="Give the job an environment variable, which the cluster's users can read.",
        ),
    ] = None,
    runtime_env: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Ray runtime environment, as for pip.")
    ] = None,
) -> None:
    """Run train, sweep or predict on a Ray cluster, follow its log and exit with its result.

    Your code and the files named by relative paths are uploaded, whatever .gitignore says, up to
    100 MiB compressed. Absolute paths are read there. Ctrl-C leaves the job running.

    The address defaults to RAY_API_SERVER_ADDRESS, then RAY_ADDRESS. The token comes from
    RAY_AUTH_TOKEN or ~/.ray/auth_token; for a cluster without one, set RAY_AUTH_MODE=disabled. For
    a proxy, RAY_JOB_HEADERS takes a JSON object of headers.

    The job gets MLFLOW_EXPERIMENT_NAME, and MLFLOW_TRACKING_URI if it names a server.
    """
    name = words[0]
    if name not in ("train", "sweep", "predict"):
        raise ConfigError(
            f"submit runs train, sweep or predict, not '{name}'. Write: submit -- train ..."
        )
    root: Any = context.find_root()
    inner = root.command.get_command(root, name)
    given = inner.make_context(name, words[1:], parent=root).params
    options = {p.opts[0]: given[p.name] for p in inner.params if p.opts[0].startswith("--")}

    from orchestrator.cluster.jobs import submission
    from orchestrator.progress import ConsoleReporter

    if name == "predict":
        arguments = [given["run"], given["inputs"]]
        options["--no-trust-code"] = not options.pop("--trust-code")
    elif given["config"] is None:
        arguments = []
    else:
        arguments = [given["config"], *(given["overrides"] or ())]
    command = submission.Command(name, arguments, options)
    server, job = submission.submit(
        address, command, include or [], env or [], runtime_env, ConsoleReporter()
    )
    if not detach:
        _follow(server, job)
    print(f"To follow it: {server.command_for('logs', job)}", file=sys.stderr)
    print(job)


def status(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="By default, all.")] = None,
    address: DashboardOption = None,
) -> None:
    """Show a submitted job's status. Exits as submit would if it failed or was stopped."""
    from analysis.io.text import printable_lines
    from orchestrator.cluster.jobs.client import JobServer

    server = JobServer(address)
    if job is not None:
        state = server.state(job)
        print(printable_lines(state.describe()))
        raise typer.Exit(state.exit_status)
    for state in server.states():
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(state.started))
        print(printable_lines(f"{state.id}  {state.status:9}  {started}  {state.command}"))


def logs(job: JobId, address: DashboardOption = None) -> None:
    """Follow a submitted job's log from its start, and exit with its result."""
    from orchestrator.cluster.jobs.client import JobServer

    _follow(JobServer(address), job)


def stop(job: JobId, address: DashboardOption = None) -> None:
    """Stop a submitted job at a checkpoint, from which --resume goes on."""
    from analysis.io.text import printable_lines
    from orchestrator.cluster.jobs.client import JobServer

    print(printable_lines(JobServer(address).stop(job).describe()))


def _follow(server: "JobServer", job: str) -> NoReturn:
    from analysis.io.text import printable_lines

    def write(text: str) -> None:
        print(printable_lines(text.expandtabs()), end="", flush=True)

    try:
        state = server.follow(job, write)
    except KeyboardInterrupt:
        follow, stop = (server.command_for(verb, job) for verb in ("logs", "stop"))
        print(f"\nThe job goes on. To follow it: {follow}\nTo stop it: {stop}", file=sys.stderr)
        raise
    print(printable_lines(state.describe()), file=sys.stderr)
    raise typer.Exit(state.exit_status)
