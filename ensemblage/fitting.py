"""Trains a run for an estimator, and holds its model in memory so that it can be pickled."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from analysis import Analysis
from analysis.api import analyze_run
from analysis.io.run_folder import ANALYSIS_FILE, MODEL_DIR
from members import references
from members.data.tabular.encoder import DROPPED
from orchestrator.config.files import flatten
from orchestrator.predict import load
from orchestrator.progress import ConsoleReporter, Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import open_folder
from orchestrator.tracking.target import find_target
from orchestrator.tracking.tracker import tracking
from orchestrator.train import load_and_tell, prepare
from orchestrator.training.baselines import write_baselines


@dataclass
class FittedRun:
    files: dict[str, bytes]
    """What prediction reads of a run folder, by relative path."""
    models: list[Callable[..., Any]]
    """The functions that the config held, whose code may not be among the files."""
    analysis: Analysis | None
    epochs: int

    def __post_init__(self) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="ensemblage-"))
        remove = weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.save(scratch)
        self.ensemble = load(scratch, models=self.models)
        # The calibration and the user's code are read on demand.
        if self.analysis is None and not (scratch / MODEL_DIR / "code").exists():
            remove()
        else:
            remove.detach()
            weakref.finalize(self.ensemble, shutil.rmtree, scratch, ignore_errors=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def save(self, folder: Path) -> None:
        if folder.is_file() or any(folder.glob("*")):
            raise ValueError(f"{folder} is not an empty folder. Choose another.")
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


class _Warner(Reporter):
    def note(self, text: str) -> None:
        if text.startswith(DROPPED):  # No other estimator leaves out a feature.
            self.warn(text)

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


def fit_run(config: Mapping[str, Any], data: Any, verbose: bool) -> FittedRun:
    """Trains as `ensemblage.train` does, but analyses only a test split, and keeps no folder."""
    reporter = ConsoleReporter() if verbose else _Warner()
    analyses: list[Analysis] = []
    with tempfile.TemporaryDirectory(prefix="ensemblage-") as scratch:
        settings, place = prepare(config, None, data, Path(scratch, "estimator"), resume=False)
        target = find_target(settings.tracking)
        with (
            references.without_stored_code(),
            open_folder(place, resume=False) as folder,
            tracking(folder, target, reporter) as begin_logging,
        ):
            loaded = load_and_tell(settings, data, reporter)

            def conclude(path: Path) -> None:
                if len(loaded.splits["test"]):
                    if settings.train.baselines:
                        write_baselines(loaded, path)
                    analyses.append(analyze_run(path, report=target is not None))

            run = Run(settings, loaded, folder, reporter, conclude=conclude)
            begin_logging()
            epochs = len(list(run.epochs()))
        kept = [*(folder.path / MODEL_DIR).rglob("*"), folder.path / ANALYSIS_FILE]
        files = {f.relative_to(folder.path).as_posix(): f.read_bytes() for f in kept if f.is_file()}
    models = [value for value in flatten(config).values() if callable(value)]
    return FittedRun(files, models, analyses[0] if analyses else None, epochs)
