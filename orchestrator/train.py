"""Trains one ensemble: from a config to a finished, analysed and logged run folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.run_folder import CONFIG_FILE, RUN_FILE
from members import references
from members.data.settings import MEMORY
from orchestrator.cluster.jobs.missing_data import naming_the_cluster
from orchestrator.config.files import ConfigSource, load_config, load_tracking_uri
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.lifecycle import open_lifecycle
from orchestrator.progress import ConsoleReporter, Reporter
from orchestrator.storage.earlier_run import inherited_settings
from orchestrator.storage.run_folder import check_destination

if TYPE_CHECKING:
    from analysis import Analysis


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
        data: In place of `data.source`: a DataFrame, an (X, y) pair, a map-style or Ray Dataset,
            or a dict of those keyed by "train", "validation" and "test".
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
    reporter = Reporter() if quiet else ConsoleReporter()
    with open_lifecycle(settings, place, reporter, resume=resume, verbose=verbose) as lifecycle:
        analysis = lifecycle.train(settings, data)
    assert analysis is not None
    return Result(lifecycle.folder.location, analysis, lifecycle.mlflow_run_id)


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
    earlier = settings.ensemble.start_from
    if inherited is None and earlier and any(k.model == "auto" for k in settings.model_sections()):
        # The key alone, as a sweep has it, then stands for --from.
        settings = load_config(
            config or {}, given, inherited_settings(earlier, settings.tracking.uri)
        )
    with naming_the_cluster():
        settings.data.check()
    place = None if out is None else os.fspath(out)
    if place is not None:
        check_destination(place, resume)
    return settings, place
