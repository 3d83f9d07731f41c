"""Runs a sweep: from a config to a finished, analysed and logged sweep folder."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from analysis.io.run_folder import CONFIG_FILE
from analysis.sweep.stored import check_format
from members import references
from orchestrator.cluster.resources import live_nodes, this_machine
from orchestrator.cluster.session import is_embedded, ray_session, started_here
from orchestrator.config.files import ConfigSource, load_config
from orchestrator.config.resuming import check_continues
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.lifecycle import Lifecycle, open_lifecycle
from orchestrator.progress import ConsoleReporter, Reporter
from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.placement import Placement
from orchestrator.sweep.progress import SweepProgress
from orchestrator.sweep.queue import TrialQueue
from orchestrator.sweep.space import DEFAULT_SPACE, Space
from orchestrator.sweep.state import SweepState
from orchestrator.train import Result, prepare

if TYPE_CHECKING:
    from analysis.sweep.api import SweepAnalysis
    from members.data.loading import Data


@dataclass(frozen=True)
class SweepResult(Result):
    """A finished sweep. `load` and `predict` take it, and use its winner."""

    analysis: "SweepAnalysis"


@references.without_stored_code()
def sweep(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> SweepResult:
    """Trains the points of `sweep.space` and evaluates the best, as `ensemblage sweep` does.

    The arguments are those of `train`.

    Raises:
        ValueError: The config, data or model is wrong, or a trial could never fit.
        RuntimeError: No point finished.
    """
    settings, place = prepare(config, overrides, data, out, resume)
    settings, space = plan(settings)
    reporter = Reporter() if quiet else ConsoleReporter()
    with open_lifecycle(
        settings, place, reporter, resume=resume, verbose=verbose, suffix="-sweep"
    ) as lifecycle:
        analysis = _run_trials(lifecycle, settings, space, data, quiet)
    return SweepResult(lifecycle.folder.location, analysis, lifecycle.mlflow_run_id)


def _run_trials(
    lifecycle: Lifecycle, settings: Config, space: Space, source: Any, quiet: bool
) -> "SweepAnalysis":
    from orchestrator.sweep.datasets import DatasetCache
    from orchestrator.sweep.outputs import finish
    from orchestrator.training.defaults import resolve
    from orchestrator.training.pinned import check_pins

    folder, interrupts, verbose = lifecycle.folder, lifecycle.interrupts, lifecycle.verbose
    placement = place_trials(settings, space, verbose)
    settings, data = lifecycle.load(settings, source, is_sweep=True)
    _check_continues(folder, settings, data)
    datasets = DatasetCache(space, settings, data, source)
    space = Space(settings, lambda each: resolve(each, datasets.data(each)))
    record = folder.record()
    for doubt in check_pins(datasets.pins, record.get("pinned")) if record else ():
        lifecycle.reporter.warn(doubt)
    state = SweepState(folder, space)
    folder.start(settings, data.fingerprint, sweep=state.record(), pinned=datasets.pins)
    queue, progress = TrialQueue(state), SweepProgress(state, quiet)
    with lifecycle.training(), folder.recording_end():
        if queue.ready():
            with ray_session(settings.cluster, verbose):
                from orchestrator.sweep.tuning import SweepRunner

                with progress.showing(), interrupts.deferred():
                    SweepRunner(
                        state, queue, placement, datasets, progress, interrupts, verbose
                    ).run()
        return finish(state, datasets)


def plan(config: Config) -> tuple[Config, Space]:
    """The config, independent of the working folder, and its checked space."""
    config = config.absolute()
    config.sweep.space = config.sweep.space or DEFAULT_SPACE
    if config.sweep.strategy == "optuna" and importlib.util.find_spec("optuna") is None:
        raise ConfigError("sweep.search=optuna needs Optuna: pip install optuna")
    return config, Space(config)


def place_trials(config: Config, space: Space, verbose: bool) -> Placement:
    """Refuses a trial that could never fit; for that, no embedded Ray need start."""
    if is_embedded(config.cluster):
        return Placement(space, [this_machine()], alone=True)
    with ray_session(config.cluster, verbose):
        return Placement(space, live_nodes(), alone=started_here())


def _check_continues(folder: RunFolder, config: Config, data: "Data") -> None:
    if not (record := folder.record()):
        return
    if "sweep" not in record:
        raise ConfigError(f"{folder.location} holds one run, not a sweep. Choose another --out.")
    check_format(record, folder.path)
    stored = load_config(folder.path / CONFIG_FILE)
    check_continues(config, stored, record["fingerprint"] == data.fingerprint)
    for key in ("space", "strategy"):
        now, before = getattr(config.sweep, key), getattr(stored.sweep, key)
        if now != before:
            raise ConfigError(
                f"Cannot resume: the sweep's {key} is {now!r:.200}, but it began with "
                f"{before!r:.200}. Set it back, or start a new sweep with another --out."
            )
    if config.sweep.seeds < stored.sweep.seeds:
        raise ConfigError(f"Cannot resume with fewer than sweep.seeds={stored.sweep.seeds}.")
