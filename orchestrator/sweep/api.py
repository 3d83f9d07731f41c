"""Runs a sweep: from a config to a finished, analysed and logged sweep folder."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.errors import InputError
from analysis.io.run_folder import CONFIG_FILE, trial_name
from analysis.sweep.stored import Trial, check_format
from members import references
from orchestrator.cluster.resources import live_nodes, this_machine
from orchestrator.cluster.session import environment, is_embedded, ray_session, started_here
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
    from orchestrator.sweep.datasets import DatasetCache

# Tune's actors have an environment of their own, so no worker that is started ahead fits them.
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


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
    folder, verbose = lifecycle.folder, lifecycle.verbose
    placement = place_trials(settings, space, verbose)
    begun: list[tuple[SweepState, DatasetCache]] = []

    def begin() -> None:
        begun.append(_begin(lifecycle, settings, source))
        ending.enter_context(lifecycle.training())
        ending.enter_context(folder.recording_end())

    with ExitStack() as ending, ExitStack() as ray:
        ray.enter_context(environment(_NO_IDLE_WORKERS))
        # Only a resume may find that nothing is left to train.
        is_resumed = bool(folder.record())
        if is_resumed:
            begin()
        else:
            ray.enter_context(ray_session(settings.cluster, verbose, meanwhile=begin))
        ((state, datasets),) = begun
        queue, progress = TrialQueue(state), SweepProgress(state, quiet)
        if queue.ready():
            if is_resumed:
                ray.enter_context(ray_session(settings.cluster, verbose))
            from orchestrator.sweep.tuning import SweepRunner

            interrupts = lifecycle.interrupts
            with progress.showing(), interrupts.deferred():
                SweepRunner(state, queue, placement, datasets, progress, interrupts, verbose).run()
        ray.close()
        from orchestrator.sweep.outputs import finish

        return finish(state, datasets)


def _begin(
    lifecycle: Lifecycle, settings: Config, source: Any
) -> tuple[SweepState, "DatasetCache"]:
    """Loads the data, checks every model on it, and starts the folder."""
    from orchestrator.sweep.datasets import DatasetCache
    from orchestrator.training.auto_folds import with_folds_of
    from orchestrator.training.defaults import resolve
    from orchestrator.training.pinned import check_pins

    folder = lifecycle.folder
    settings, data = lifecycle.load(settings, source, is_sweep=True)
    settings = with_folds_of(settings, data)  # Once, as all trials share one split.
    _check_continues(folder, settings, data)
    datasets = DatasetCache(Space(settings), settings, data, source)
    space = Space(settings, lambda each: resolve(each, datasets.data(each)))
    record = folder.record()
    for doubt in check_pins(datasets.pins, record.get("pinned")) if record else ():
        lifecycle.reporter.warn(doubt)
    state = SweepState(folder, space)
    folder.start(settings, data.fingerprint, sweep=state.record(), pinned=datasets.pins)
    return state, datasets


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


def plan_packs(config: Config, space: Space, placement: Placement) -> list[list[Trial]]:
    """The packs that a new sweep would start with. They depend on the data, which this loads."""
    from orchestrator.sweep.datasets import DatasetCache
    from orchestrator.sweep.packing import Packer
    from orchestrator.training.auto_folds import with_folds_of
    from orchestrator.training.defaults import load_for, resolve

    sweep, reporter = config.sweep, ConsoleReporter()
    if sweep.pack == 1 or not space.points:
        return []
    if sweep.budget or any(kind.backbone for kind in config.ensemble.kinds()):
        reporter.note("With a budget or a backbone, packs are sized as the sweep runs.")
        return []
    try:
        data = load_for(config, tell=reporter.note)
        config = with_folds_of(config, data)
        datasets = DatasetCache(Space(config), config, data, None)
    except (ConfigError, InputError, OSError) as error:
        reporter.warn(f"The packs are unknown: {error}")
        return []
    space = Space(config, lambda each: resolve(each, datasets.data(each)))
    by_resources = defaultdict(list)
    for point, settings in enumerate(space.points):
        for seed in space.seeds[:1] if sweep.asha else space.seeds:
            trial = Trial(point, seed, settings, Path(trial_name(point, seed)))
            by_resources[placement.resources(settings)].append(trial)
    packer = Packer(space, placement, datasets)
    return [
        pack
        for resources, trials in by_resources.items()
        for pack in packer.plan(trials, placement.slots(resources))
    ]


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
