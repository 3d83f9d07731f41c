"""Trains a run for an estimator, and holds its model in memory so that it can be pickled."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from analysis import Analysis
from analysis.io.run_folder import ANALYSIS_FILE, MODEL_DIR
from analysis.io.temporary import TemporaryFolder
from members import references
from members.data.tabular.encoder import DROPPED
from orchestrator.config.files import flatten
from orchestrator.lifecycle import open_lifecycle
from orchestrator.predict import load
from orchestrator.progress import ConsoleReporter, Reporter
from orchestrator.train import prepare


@dataclass
class FittedRun:
    files: dict[str, bytes]
    """What prediction reads of a run folder, by relative path."""
    models: list[Callable[..., Any]]
    """The functions that the config held, whose code may not be among the files."""
    analysis: Analysis | None
    epochs: int

    def __post_init__(self) -> None:
        scratch = TemporaryFolder()
        self.save(scratch.path)
        self.ensemble = load(scratch.path, models=self.models)
        # The calibration and the user's code are read on demand.
        if self.analysis is None and not (scratch.path / MODEL_DIR / "code").exists():
            scratch.remove()
        else:
            scratch.lend_to(self.ensemble)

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
    with TemporaryFolder() as scratch:
        settings, place = prepare(config, None, data, scratch / "estimator", resume=False)
        with (
            references.without_stored_code(),
            open_lifecycle(settings, place, reporter, is_temporary=True) as lifecycle,
        ):
            analysis = lifecycle.train(settings, data)
        folder = lifecycle.folder
        epochs = folder.record()["epochs"]
        kept = [*(folder.path / MODEL_DIR).rglob("*"), folder.path / ANALYSIS_FILE]
        files = {f.relative_to(folder.path).as_posix(): f.read_bytes() for f in kept if f.is_file()}
    models = [value for value in flatten(config).values() if callable(value)]
    return FittedRun(files, models, analysis, epochs)
