"""Turns a `train`, `sweep` or `predict` command line into a Ray job."""

import json
import os
import secrets
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.runtime_env import RuntimeEnv

from analysis.io.mlflow_store import is_server
from analysis.io.redaction import redact
from analysis.io.run_folder import ANALYSIS_FILE, MODEL_DIR
from analysis.io.uris import is_uri
from orchestrator.cluster.jobs.bundle import ENTRYPOINT, write_bundle
from orchestrator.cluster.jobs.client import STOP_SECONDS, JobServer
from orchestrator.cluster.jobs.user_files import UserFiles
from orchestrator.cluster.session import environment
from orchestrator.config.files import (
    dump_config,
    find_config,
    load_config,
    parse_overrides,
    read_yaml,
    split_arguments,
)
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.progress import Reporter
from orchestrator.storage.fetching import find_run, is_remote
from orchestrator.storage.prediction_table import check_destination
from orchestrator.tracking.target import find_target

_EXPERIMENT, _STORE = "MLFLOW_EXPERIMENT_NAME", "MLFLOW_TRACKING_URI"


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    """The config, if there is one, and the overrides; or the run and the input to predict on."""
    options: dict[str, Any]
    """By flag, such as --out."""

    def words(self, arguments: Sequence[str]) -> list[str]:
        flags = []
        for flag, value in self.options.items():
            if value is True:
                flags.append(flag)
            elif isinstance(value, list | tuple):
                flags += [f"{flag}={each}" for each in value]
            elif value is not None and value is not False:
                flags.append(f"{flag}={value}")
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
    env_vars, config, text = runtime_env["env_vars"], None, None
    if experiment := env_vars.get(_EXPERIMENT) or os.environ.get(_EXPERIMENT):
        env_vars[_EXPERIMENT] = experiment
    if _means_the_same_there(store := os.environ.get(_STORE, "")):
        env_vars.setdefault(_STORE, store)
    if earlier := command.options.get("--from"):
        files.take_from(earlier, "ensemble.start_from")
    if command.name == "predict":
        arguments = _prediction_arguments(command, files)
    elif command.arguments and _is_on_the_cluster(command.arguments[0]):
        arguments = command.arguments
    elif earlier:
        text, arguments = _partial_config(command, files)
    else:
        with environment({_EXPERIMENT: experiment or ""}):  # The config is completed here.
            config = _read_config(command)
        if config.tracking.uri and _means_the_same_there(config.tracking.uri):
            # As a variable, since a stored config holds no password.
            env_vars[_STORE], config.tracking.uri = config.tracking.uri, None
        text, arguments = dump_config(_for_the_cluster(config, files), keep_arguments=True), []
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "job.zip")
        write_bundle(archive, files.files, command.words(arguments), text)
        server, job = JobServer(address), f"{command.name}-{secrets.token_hex(4)}"
        _warn_of_the_head(command, config, reporter)
        shown = shlex.join(map(redact, command.words(command.arguments)))
        server.submit(job, ENTRYPOINT, runtime_env | {"working_dir": str(archive)}, shown)
        size = archive.stat().st_size / 2**20
    own = f" with {len(files.files):,} of your files" if files.files else ""
    reporter.note(f"Submitted job {job} to {server.shown}{own} ({size:.1f} MiB).")
    return server, job


def _prediction_arguments(command: Command, files: UserFiles) -> list[str]:
    """Of a run that is uploaded, only what prediction reads is."""
    (run, inputs), options = command.arguments, command.options
    check_destination(options["--out"], None, options["--resume"])
    if not is_remote(run) and not Path(run).expanduser().is_absolute():
        folder = find_run(run)
        files.add(folder / MODEL_DIR, "RUN")
        if (folder / ANALYSIS_FILE).exists():
            files.add(folder / ANALYSIS_FILE, "RUN")
    return [run, files.take_from(inputs, "source")]


def _is_on_the_cluster(config: str) -> bool:
    """An absolute path that is no file here: a config there, or the folder of a run to resume."""
    return os.path.isabs(config) and not os.path.isfile(config)


def _read_config(command: Command) -> Config:
    if not command.arguments:
        raise ConfigError("Give a config, key=value pairs, or --from RUN.")
    source, words = split_arguments(command.arguments[0], command.arguments[1:])
    if isinstance(source, str) and os.path.isdir(source) and command.options.get("--resume"):
        raise ConfigError(
            f"Name the run to resume by its absolute path on the cluster, not {source}."
        )
    if isinstance(source, str) and os.path.isfile(source):
        # What lies beside it is then relative, and so is uploaded.
        source = os.path.relpath(source)
    if command.options.get("--resume") and not command.options.get("--out"):
        raise ConfigError("--resume needs --out, or the run's folder in place of the config.")
    config = load_config(source, parse_overrides(words))
    find_target(config.tracking)
    return config


def _partial_config(command: Command, files: UserFiles) -> tuple[str, list[str]]:
    """The config's text and the overrides, unchecked: the run to start from has the other keys."""
    given = command.arguments
    source, words = split_arguments(given[0], given[1:]) if given else ({}, [])
    tree = files.take_from(read_yaml(find_config(source)) if isinstance(source, str) else {})
    overrides = files.take_from(parse_overrides(words))
    return _yaml(tree), [f"{key}={_yaml(value)}" for key, value in overrides.items()]


def _yaml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _means_the_same_there(uri: str) -> bool:
    return uri.lower() == "none" or is_server(uri)


def _for_the_cluster(config: Config, files: UserFiles) -> Config:
    tree = files.take_from(config.model_dump())
    if config.data.cache and not Path(config.data.cache).expanduser().is_absolute():
        tree["data"]["cache"] = f"~/ensemblage/{config.data.cache}"
    return load_config(tree)


def _warn_of_the_head(command: Command, config: Config | None, reporter: Reporter) -> None:
    out = command.options.get("--out") or "runs"
    resumes_in_place = command.options.get("--resume") and not command.options.get("--out")
    if not resumes_in_place and not is_uri(out) and not Path(out).expanduser().is_absolute():
        reporter.warn(
            f"The results go to ~/ensemblage/{out} on the head node, and last only as long as its "
            "disk. To keep them, give --out a shared path or an object-store URI."
        )
    if command.name == "train" and config and not config.cluster.workers:
        reporter.warn(
            "cluster.workers=0 trains on the head node alone. Raise it to use the others."
        )
    if command.name == "predict" and not command.options["--workers"]:
        reporter.warn("Without --workers, the head node predicts alone.")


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
