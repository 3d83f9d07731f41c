"""Trains one ensemble: from a config to a finished, analysed and logged run folder."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.redaction import redact
from analysis.io.run_folder import CONFIG_FILE, RUN_FILE
from members import references
from members.data.settings import MEMORY
from orchestrator.cluster.jobs.missing_data import naming_the_cluster
from orchestrator.config.files import ConfigSource, load_config, load_tracking_uri
from orchestrator.config.resuming import with_stored_choices
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.interrupts import Interrupts
from orchestrator.progress import ConsoleReporter, Reporter
from orchestrator.storage.earlier_run import inherited_settings
from orchestrator.storage.run_folder import RunFolder, check_destination, open_folder
from orchestrator.tracking.target import find_target
from orchestrator.tracking.tracker import tracking

if TYPE_CHECKING:
    from analysis import Analysis
    from members.data.loading import Data


@dataclass(frozen=True)
class Result:
    """A finished run. `load`, `predict` and `analyze` take it in place of its folder."""

    folder: str
    analysis: "Analysis"
    mlflow_run_id: str | None

    def __fspath__(self) -> str:
        return self.folder

    def _repr_html_(self) -> str:
        return self.analysis._repr_html_()


@references.without_stored_code()
def train(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    quiet: bool = False,
    verbose: bool = False,
    start_from: str | os.PathLike[str] | None = None,
) -> Result:
    """Trains an ensemble, as `ensemblage train` does.

    Args:
        config: A YAML file, the name of a shipped config, or a dict with nested or dotted keys.
            In a dict, a model may be the class or function itself.
        overrides: Values by dotted key, which replace the config's.
        data: In place of `data.source`: a DataFrame, an (X, y) pair, a map-style Dataset, or a
            dict of those keyed by "train", "validation" and "test".
        out: The run's folder or object-store URI; by default a new folder under runs/.
        resume: Continue the run in `out`, if there is one.
        quiet: Print no progress and no warnings.
        verbose: Also show what Ray and MLflow print.
        start_from: A run, as for `load`, whose members and preprocessing to start from. Its
            config then stands wherever `config` and `overrides` are silent.

    Raises:
        ValueError: The config, data or model is wrong; the message names the cause.
        RuntimeError: The run failed.
    """
    settings, place = prepare(config, overrides, data, out, resume, start_from)
    target = find_target(settings.tracking)
    reporter = Reporter() if quiet else ConsoleReporter()
    interrupts = Interrupts()
    with interrupts.handled(), open_folder(place, resume, name=default_name(settings)) as folder:
        with tracking(folder, target, reporter, verbose) as begin_logging:
            if "sweep" in folder.record():
                raise ConfigError(f"{folder.location} holds a sweep. Use ensemblage sweep.")
            from analysis import analyze
            from analysis.api import analyze_run
            from analysis.sources.source import stored_splits
            from orchestrator.run import Run
            from orchestrator.training.baselines import write_baselines

            if folder.record():
                settings = with_stored_choices(settings, load_config(folder.path / CONFIG_FILE))
            loaded = load_and_tell(settings, data, reporter, folder.record().get("fingerprint"))
            analyses: list[Analysis] = []

            def conclude(path: Path) -> None:
                for note in write_baselines(loaded, path) if settings.train.baselines else ():
                    reporter.note(note)
                analyses.append(analyze_run(path))

            run = Run(settings, loaded, folder, reporter, verbose, conclude)
            if run.is_trained:
                reporter.note(f"{folder.location} is already trained.")
                analyses.append(analyze(folder.path, stored_splits(folder.path)[-1]))
            begin_logging()
            with telling_how_to_resume(folder, reporter):
                for _ in run.epochs(interrupts):
                    pass
        return Result(folder.location, analyses[0], folder.record().get("mlflow", {}).get("run_id"))


def prepare(
    config: ConfigSource | None,
    overrides: Mapping[str, Any] | None,
    data: Any,
    out: str | os.PathLike[str] | None,
    resume: bool,
    start_from: str | os.PathLike[str] | None = None,
) -> tuple[Config, str | None]:
    """The config and the output's place, after every check that needs no slow import."""
    in_memory = {} if data is None else {"data.source": MEMORY}
    if resume and isinstance(config, str | Path) and Path(config, CONFIG_FILE).is_file():
        config = Path(config, CONFIG_FILE)
    if resume and out is None:
        if not (isinstance(config, str | Path) and Path(config).with_name(RUN_FILE).is_file()):
            raise ConfigError("--resume needs --out, or the run's folder in place of the config.")
        out = Path(config).resolve().parent
    given, inherited = {**(overrides or {}), **in_memory}, None
    if start_from is not None:
        given["ensemble.start_from"] = os.fspath(start_from)
        store = load_tracking_uri(config or {}, given)
        inherited = inherited_settings(os.fspath(start_from), store)
    settings = load_config(config or {}, given, inherited)
    with naming_the_cluster():
        settings.data.check()
    place = None if out is None else os.fspath(out)
    if place is not None:
        check_destination(place, resume)
    return settings, place


def load_and_tell(
    settings: Config, data: Any, reporter: Reporter, resumes: str | None = None
) -> "Data":
    from orchestrator.training.defaults import load_for

    loaded = load_for(settings, data, resumes, tell=reporter.note)
    for note in loaded.notes:
        reporter.note(note)
    for warning in loaded.warnings:
        reporter.warn(warning)
    return loaded


def default_name(settings: Config) -> str:
    stem = Path(redact(settings.data.source).partition("?")[0].rpartition(":")[2]).stem
    return re.sub(r"[^\w-]+", "-", stem).strip("-")[:40] or "run"


@contextmanager
def telling_how_to_resume(folder: RunFolder, reporter: Reporter) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        reporter.note(f"Interrupted. To go on, add: --out {shlex.quote(folder.location)} --resume")
        raise
