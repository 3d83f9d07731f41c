"""What a finished sweep leaves beside its trials: the report, best/ and ensemble/."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from analysis.api import analyze_run
from analysis.io.atomic import atomic_write
from analysis.io.run_folder import (
    BASELINES_FILE,
    BEST_CONFIG_FILE,
    BEST_DIR,
    ENSEMBLE_DIR,
    MODEL_DIR,
    SEEN_INPUTS_FILE,
    TRIALS_TABLE,
    predictions_file,
    read_record,
)
from analysis.sources.source import stored_splits
from analysis.sources.union import member_order
from analysis.storage import write_predictions
from analysis.sweep.api import SweepAnalysis, config_text, read_results, write_table
from analysis.sweep.ensemble import joined_trials
from analysis.sweep.labels import last_line
from analysis.sweep.results import trial_rows
from analysis.sweep.stored import Trial
from members.ensemble import join_models, model_inputs, read_description
from orchestrator.config.files import dump_config
from orchestrator.config.schema import Config
from orchestrator.errors import RunError
from orchestrator.report_explanation import write_explanation
from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.datasets import DatasetCache
from orchestrator.sweep.state import SweepState
from orchestrator.training.baselines import write_baselines
from orchestrator.training.data_summary import write_data_summary


def finish(state: SweepState, datasets: DatasetCache) -> SweepAnalysis:
    """Writes them all, and marks the sweep as finished."""
    path = state.path
    if (winner := state.winner()) is None:
        write_table(path / TRIALS_TABLE, trial_rows(state, {}))
        failed = next(trial for trial in state if trial.status == "failed")
        raise RunError(
            f"No point finished on all its seeds. {failed.name} failed: {last_line(failed.error)}"
        )
    wanted = model_inputs(state.best_trial(winner).path / MODEL_DIR)
    models = {trial.name: trial.path / MODEL_DIR for trial in state if trial.is_trained}
    # The models of trials that lost may have been deleted to save space.
    state.other_preprocessing = [
        name
        for name, model in models.items()
        if not model.is_dir() or model_inputs(model) != wanted
    ]
    state.save()
    results = read_results(path, status="finished")
    named = {trial.name: trial for trial in state}
    best = named[results.best_trial]
    config = state.space.config_at(best.settings, best.seed).absolute()
    atomic_write(path / BEST_CONFIG_FILE, dump_config(config).encode())
    data = datasets.data(config)
    with _replacing_run(path / BEST_DIR) as folder:
        shutil.copytree(best.path, folder, ignore=shutil.ignore_patterns(".*"))
        if config.train.baselines:
            write_baselines(data, folder)
        write_data_summary(data, folder)
        write_explanation(data, folder)
        of_best = analyze_run(folder)
    analysis = SweepAnalysis(results, of_best, config_text(path))
    analysis.save(path)
    with _replacing_run(path / ENSEMBLE_DIR) as folder:
        trials = [named[name] for name in results.ensemble.trials]
        _write_ensemble(trials, path / BEST_DIR, config, f"{results.name} ensemble", folder)
        write_data_summary(data, folder)
        analyze_run(folder)

    figures = {f"winner/{k}": v.mean for k, v in results.point(best.point).figures.items()}
    figures |= {f"ensemble/{key}": value for key, value in results.ensemble.figures.items()}
    state.save(status="finished", results=figures)
    return analysis


@contextmanager
def _replacing_run(destination: Path) -> Iterator[Path]:
    """A run folder to fill, which then takes the place of `destination`."""
    partial = destination.with_name(f".{destination.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    shutil.rmtree(destination, ignore_errors=True)
    partial.rename(destination)


def _write_ensemble(
    trials: list[Trial], best: Path, config: Config, name: str, folder: Path
) -> None:
    record, folds = read_record(best), config.ensemble.fold_count
    for split in stored_splits(best):
        write_predictions(predictions_file(folder, split), joined_trials(trials, split, folds))
    models = {trial.name: trial.path / MODEL_DIR for trial in trials}
    sizes = [len(read_description(model)["members"]) for model in models.values()]
    join_models(models, member_order(sizes, folds), folder / MODEL_DIR)
    for file in (best / BASELINES_FILE, best / SEEN_INPUTS_FILE):
        if file.is_file():
            shutil.copyfile(file, folder / file.name)
    run, kept = RunFolder(folder), {k: record.get(k) for k in ("warnings", "folds", "workers")}
    run.start(config, record["fingerprint"], name, trials=[t.name for t in trials], **kept)
    run.update(status="finished")
