"""Turns the finished trials into what the user takes away."""

import shutil

from analysis.api import analyze_run
from analysis.io.atomic import atomic_write
from analysis.options import Options
from analysis.sweep.facts import point_of, trial_row
from analysis.sweep.labels import last_line
from analysis.sweep.result import SweepAnalysis, analyze_sweep, write_table
from analysis.sweep.stored import read_sweep
from orchestrator.config.files import dump_config
from orchestrator.errors import RunError
from orchestrator.sweep.state import SweepState


def conclude(ledger: SweepState) -> SweepAnalysis:
    """Writes best/, best.yaml, the tables and the report, and marks the sweep as finished."""
    path = ledger.folder.path
    if ledger.winner() is None:
        stored = read_sweep(path)
        write_table(path / "trials.parquet", [trial_row(stored, t, {}) for t in stored.trials])
        failed = next(trial for trial in ledger if trial.status == "failed")
        raise RunError(
            f"No point finished on all its seeds. {failed.name} failed: {last_line(failed.error)}"
        )
    analysis = analyze_sweep(path, Options(), concluding=True)
    analysis.save(path)
    best = next(trial for trial in ledger if trial.name == analysis.best_trial)
    config = dump_config(ledger.space.config_at(best.settings, best.seed).absolute()).encode()
    atomic_write(path / "best.yaml", config)

    partial = path / ".best.partial"
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(best.folder.path, partial, ignore=shutil.ignore_patterns(".*"))
    analyze_run(partial)
    shutil.rmtree(path / "best", ignore_errors=True)
    partial.rename(path / "best")

    figures = point_of(analysis.to_dict(), analysis.winner)["figures"]
    results = {f"winner/{name}": figure["mean"] for name, figure in figures.items()}
    ledger.save(status="finished", results=results)
    return analysis
