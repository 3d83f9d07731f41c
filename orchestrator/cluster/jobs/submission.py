"""Turns a `train` or `sweep` command line into a Ray job."""

import os
import secrets
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.runtime_env import RuntimeEnv

from analysis.io.redaction import redact
from analysis.io.uris import is_uri
from orchestrator.cluster.jobs.bundle import ENTRYPOINT, write_bundle
from orchestrator.cluster.jobs.client import STOP_SECONDS, JobServer
from orchestrator.cluster.jobs.user_files import UserFiles
from orchestrator.config.files import (
    dump_config,
    load_config,
    parse_overrides,
    read_yaml,
    split_arguments,
)
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.progress import Reporter
from orchestrator.tracking.target import find_target


@dataclass(frozen=True)
class Command:
    name: str
    config: str
    overrides: Sequence[str]
    options: dict[str, Any]
    """By flag, such as --out."""

    def words(self, arguments: Sequence[str]) -> list[str]:
        flags = [
            flag if value is True else f"{flag}={value}"
            for flag, value in self.options.items()
            if value is not None and value is not False
        ]
        return [self.name, *arguments, *flags]


def submit(
    address: str | None,
    command: Command,
    include: Sequence[Path],
    variables: Sequence[str],
    runtime_env_file: Path | None,
    reporter: Reporter,
) -> tuple[JobServer, str]:
    """Checks all that can be checked here, then starts the job and returns its id."""
    runtime_env, files = _runtime_env(runtime_env_file, variables), UserFiles()
    for path in include:
        files.add(path, "--include")
    arguments = [command.config, *command.overrides]
    shown = shlex.join(map(redact, command.words(arguments)))
    config = None if _is_on_the_cluster(command.config) else _read_config(command)
    own_uri, env_vars = config and config.tracking.uri, runtime_env["env_vars"]
    if config and own_uri and _means_the_same_there(own_uri):
        # As a variable, since a stored config holds no password.
        env_vars["MLFLOW_TRACKING_URI"], config.tracking.uri = own_uri, None
    elif _means_the_same_there(inherited := os.environ.get("MLFLOW_TRACKING_URI", "")):
        env_vars.setdefault("MLFLOW_TRACKING_URI", inherited)
    text = dump_config(_for_the_cluster(config, files)) if config else None
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "job.zip")
        write_bundle(archive, files.files, command.words([] if config else arguments), text)
        server, job = JobServer(address), f"{command.name}-{secrets.token_hex(4)}"
        if config is not None:
            _warn_of_the_head(command, config, reporter)
        server.submit(job, ENTRYPOINT, runtime_env | {"working_dir": str(archive)}, shown)
        size = archive.stat().st_size / 2**20
    own = f" with {len(files.files):,} of your files" if files.files else ""
    reporter.note(f"Submitted job {job} to {server.shown}{own} ({size:.1f} MiB).")
    return server, job


def _is_on_the_cluster(config: str) -> bool:
    """An absolute path that is no file here: a config there, or the folder of a run to resume."""
    return os.path.isabs(config) and not os.path.isfile(config)


def _read_config(command: Command) -> Config:
    source, words = split_arguments(command.config, list(command.overrides))
    if isinstance(source, str) and os.path.isdir(source) and command.options.get("--resume"):
        raise ConfigError(
            f"Name the run to resume by its absolute path on the cluster, not {source}."
        )
    if isinstance(source, str) and os.path.isfile(source):
        source = os.path.relpath(
            source
        )  # What lies beside it is then relative, and so is uploaded.
    if command.options.get("--resume") and not command.options.get("--out"):
        raise ConfigError("--resume needs --out, or the run's folder in place of the config.")
    config = load_config(source, parse_overrides(words))
    find_target(config.tracking)
    return config


def _means_the_same_there(uri: str) -> bool:
    """True of a tracking server, but not of a file on this machine."""
    return uri.lower() == "none" or (is_uri(uri) and not uri.startswith(("sqlite:", "file:")))


def _for_the_cluster(config: Config, files: UserFiles) -> Config:
    tree = files.take_from(config.model_dump())
    if config.data.cache and not Path(config.data.cache).expanduser().is_absolute():
        tree["data"]["cache"] = f"~/ensemblage/{config.data.cache}"
    return load_config(tree)


def _warn_of_the_head(command: Command, config: Config, reporter: Reporter) -> None:
    out = command.options.get("--out") or "runs"
    if not is_uri(out) and not Path(out).expanduser().is_absolute():
        reporter.warn(
            f"The results go to ~/ensemblage/{out} on the head node, and last only as long as its "
            "disk. To keep them, give --out a shared path or an object-store URI."
        )
    if command.name == "train" and not config.cluster.workers:
        reporter.warn(
            "cluster.workers=0 trains on the head node alone. Raise it to use the others."
        )


def _runtime_env(file: Path | None, variables: Sequence[str]) -> dict[str, Any]:
    given = {} if file is None else read_yaml(file) or {}
    try:
        env_vars = {str(name): str(value) for name, value in (given.get("env_vars") or {}).items()}
    except AttributeError:
        raise ConfigError(f"{file} is not a Ray runtime environment in YAML.") from None
    if "working_dir" in given:
        raise ConfigError(f"{file} sets working_dir, which submit makes. Add files with --include.")
    try:
        RuntimeEnv(**given)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{file}: {redact(' '.join(str(error).split()))[:200]}") from None
    for variable in variables:
        name, equals, value = variable.partition("=")
        if not name or (not equals and name not in os.environ):
            raise ConfigError(f"--env {name}: no such variable is set here. Write NAME=VALUE.")
        env_vars[name] = value if equals else os.environ[name]
    # Ray would kill a stopped job after 3 s, before it has a checkpoint and its MLflow status.
    return given | {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)} | env_vars}
