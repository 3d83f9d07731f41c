"""What `train`, the estimators and `sweep` all do: open a folder, load data, log, and end."""

import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.io.progress import hidden_progress
from analysis.io.redaction import redact
from analysis.io.run_folder import BASELINES_FILE, CONFIG_FILE, MODEL_DIR, REFIT_DIR
from orchestrator.config.files import load_config
from orchestrator.config.resuming import with_stored_choices
from orchestrator.config.schema import Config
from orchestrator.config.unused import secret_warnings, unused_key_warnings
from orchestrator.errors import ConfigError
from orchestrator.interrupts import Interrupts
from orchestrator.progress import Reporter
from orchestrator.storage.run_folder import RunFolder, open_folder
from orchestrator.tracking.target import find_target
from orchestrator.tracking.tracker import tracking

if TYPE_CHECKING:
    from analysis import Analysis
    from members.data.disk.pieces import Mapper
    from members.data.loading import Data
    from orchestrator.run import Run
    from orchestrator.training.time_budget import TimeBudget


@dataclass
class Lifecycle:
    """The open folder of a run or a sweep. Imports torch only once it is asked for data."""

    folder: RunFolder
    reporter: Reporter
    interrupts: Interrupts
    verbose: bool
    is_temporary: bool
    """The folder is deleted afterwards, so nobody resumes the run or opens its report there."""
    is_tracked: bool
    begin_logging: Callable[[], None]
    began: float
    """On the monotonic clock."""
    sessions: ExitStack
    """Keeps a cluster that encoded the data joined for training."""
    mlflow_run_id: str | None = None
    """Known once the folder is closed."""

    def load(self, settings: Config, source: Any, is_sweep: bool = False) -> tuple[Config, "Data"]:
        """The settings with the choices that a resumed run began with, and their data."""
        from orchestrator.cluster.encoding import RayMapper
        from orchestrator.cluster.session import is_embedded
        from orchestrator.training.defaults import resolve

        record = self.folder.record()
        if record:
            settings = with_stored_choices(settings, load_config(self.folder.path / CONFIG_FILE))
        mapper = None
        if (is_sweep or settings.cluster.workers) and not is_embedded(settings.cluster):
            mapper = RayMapper(settings.cluster, self.sessions, self.reporter, self.verbose)
        data = load_and_tell(settings, source, self.reporter, record.get("fingerprint"), mapper)
        unused = unused_key_warnings(resolve(settings, data), data.info.task, is_sweep)
        for warning in unused + secret_warnings(settings):
            self.reporter.warn(warning)
            data.warnings.append(warning)
        return settings, data

    @contextmanager
    def training(self) -> Iterator[None]:
        """Logs to MLflow from here on, and says how to resume if the block is interrupted."""
        self.begin_logging()
        try:
            yield
        except KeyboardInterrupt:
            if not self.is_temporary:
                place = shlex.quote(self.folder.location)
                self.reporter.note(f"Interrupted. To go on, add: --out {place} --resume")
            raise

    def train(self, settings: Config, source: Any) -> "Analysis | None":
        """Trains one run to its end. A temporary one is analysed only if it has a test split."""
        if "sweep" in self.folder.record():
            raise ConfigError(f"{self.folder.location} holds a sweep. Use ensemblage sweep.")
        from analysis import analyze
        from analysis.sources.source import stored_splits
        from orchestrator.run import Run
        from orchestrator.training.refit import before_refit
        from orchestrator.training.time_budget import TimeBudget

        # A stored config has every key, so only the first attempt can tell.
        open_ended = "epochs" not in settings.train.model_fields_set
        open_ended = self.folder.record().get("open_ended", open_ended)
        settings, data = self.load(settings, source)
        if settings.train.refit:
            data = before_refit(data, settings)
        budget = None
        if settings.train.time_limit is not None:
            budget = TimeBudget(settings.train.time_limit, self.began, self.is_tracked)
        analysis: Analysis | None = None

        def conclude(_: Path) -> None:
            nonlocal analysis
            analysis = self._conclude(settings, data, budget)
            if settings.train.refit:
                self._refit(run.config, data, source, budget)

        run = Run(settings, data, self.folder, self.reporter, self.verbose, conclude)
        if run.is_trained:
            self.reporter.note(f"{self.folder.location} is already trained.")
            analysis = analyze(self.folder.path, stored_splits(self.folder.path)[-1])
        with self.training():
            if budget is not None and not run.is_trained:
                with self.folder.recording_end():
                    self._set_limit(run, data, budget, open_ended)
            for _ in run.epochs(self.interrupts):
                pass
        if budget is not None and (warning := budget.overrun_warning()):
            self.reporter.warn(warning)
        return analysis

    def _set_limit(self, run: "Run", data: "Data", budget: "TimeBudget", open_ended: bool) -> None:
        """Fits the baselines first where they can be, so that training gets what they leave."""
        self.folder.update(open_ended=open_ended)
        can_come_first = "lightgbm" not in run.config.ensemble.trees or data.folds is not None
        if can_come_first:
            self._write_baselines(run.config, data, budget)
        run.limit = budget.first_fit(run.config, data, open_ended, has_baselines=can_come_first)

    def _write_baselines(self, settings: Config, data: "Data", budget: "TimeBudget | None") -> None:
        from orchestrator.training.baselines import write_baselines

        if settings.train.baselines and not (self.folder.path / BASELINES_FILE).exists():
            seconds = None if budget is None else budget.for_baselines
            for note in write_baselines(data, self.folder.path, seconds):
                self.reporter.note(note)

    def _refit(self, first: Config, data: "Data", source: Any, budget: "TimeBudget | None") -> None:
        """Trains on all rows as a run of its own inside the folder, which a resume continues."""
        from orchestrator.run import Run
        from orchestrator.training.data_summary import write_data_summary
        from orchestrator.training.refit import FirstFit, adopt_model, all_rows, refit_config

        path, record = self.folder.path, self.folder.record()
        config, inner = refit_config(first, record), RunFolder(path / REFIT_DIR)
        whole = all_rows(config, data, source, self.reporter.note)
        rows = len(whole.splits["train"])
        self.reporter.note(f"Training again on all {rows:,} rows (train.refit).")
        if inner.record().get("status") == "finished" and not (inner.path / MODEL_DIR).is_dir():
            shutil.rmtree(inner.path)  # It was killed while its model was adopted.
        first_fit = FirstFit.read(path, record)
        run = Run(config, whole, inner, self.reporter, self.verbose, first_fit=first_fit)
        run.limit = None if budget is None else budget.refit()
        for _ in run.epochs(self.interrupts):
            pass
        write_data_summary(whole, inner.path, held_out=(data, path))
        self.folder.update(refit={"examples": rows, "steps": inner.record()["steps"]})
        adopt_model(inner.path, path)

    def _conclude(
        self, settings: Config, data: "Data", budget: "TimeBudget | None"
    ) -> "Analysis | None":
        from analysis.api import analyze_run
        from orchestrator.report_explanation import write_explanation
        from orchestrator.training.data_summary import write_data_summary

        write_data_summary(data, self.folder.path)
        if self.is_temporary and not len(data.splits["test"]):
            return None
        self._write_baselines(settings, data, budget)
        has_report = self.is_tracked or not self.is_temporary
        if has_report:
            write_explanation(data, self.folder.path, is_timed=budget is not None)
        return analyze_run(self.folder.path, report=has_report)


@contextmanager
def open_lifecycle(
    settings: Config,
    place: str | None,
    reporter: Reporter,
    *,
    resume: bool = False,
    verbose: bool = False,
    suffix: str = "",
    is_temporary: bool = False,
) -> Iterator[Lifecycle]:
    """Locks the folder, takes over signals and starts MLflow's uploader.

    Without a `place`, the folder is named after the data and the `suffix`.
    """
    began = time.monotonic()
    target, interrupts = find_target(settings.tracking), Interrupts()
    with (
        nullcontext() if reporter.shows_progress else hidden_progress(),
        nullcontext() if is_temporary else interrupts.handled(),
        open_folder(place, resume, name=_default_name(settings) + suffix) as folder,
    ):
        with tracking(folder, target, reporter, verbose) as begin_logging, ExitStack() as sessions:
            lifecycle = Lifecycle(
                folder,
                reporter,
                interrupts,
                verbose=verbose,
                is_temporary=is_temporary,
                is_tracked=target is not None,
                begin_logging=begin_logging,
                began=began,
                sessions=sessions,
            )
            yield lifecycle
        lifecycle.mlflow_run_id = folder.record().get("mlflow", {}).get("run_id")


def load_and_tell(
    settings: Config,
    data: Any,
    reporter: Reporter,
    resumes: str | None = None,
    mapper: "Mapper | None" = None,
) -> "Data":
    from members.data.disk.pieces import map_here
    from orchestrator.training.defaults import load_for

    loaded = load_for(settings, data, resumes, tell=reporter.note, mapper=mapper or map_here)
    for note in loaded.notes:
        reporter.note(note)
    for warning in loaded.warnings:
        reporter.warn(warning)
    return loaded


def _default_name(settings: Config) -> str:
    stem = Path(redact(settings.data.source).partition("?")[0].rpartition(":")[2]).stem
    return re.sub(r"[^\w-]+", "-", stem).strip("-")[:40] or "run"
