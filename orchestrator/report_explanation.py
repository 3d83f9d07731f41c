"""The explanation that training puts into a table's report."""

from pathlib import Path

from analysis.io.atomic import write_text
from analysis.io.columns import columns_file
from analysis.io.run_folder import EXPLANATION_FILE, MODEL_DIR, read_history, read_record
from members.data.loading import Data
from members.ensemble import networks_of, read_description
from members.randomness import CPU, preserved_globals
from members.stored_code import is_trusted
from orchestrator.explain import explain_ensemble
from orchestrator.predict import Ensemble
from orchestrator.training.time_budget import EXPLAINED_ROWS

# Rows predicted, over all columns. A forward pass costs a third of a training step.
_LEAST_WORK, _MOST_WORK, _WORK_PER_TRAINED_ROW = 20_000, 60_000, 0.1
_LEAST_ROWS, _MOST_ROWS = 100, 4_000


@preserved_globals(CPU)
def write_explanation(data: Data, folder: Path, is_timed: bool = False) -> None:
    """Explains a table's model for its report, in a few percent of the training's time.

    The user's own models are left to `explain`, since loading them runs their code again.
    """
    models = {entry["model"] for entry in networks_of(read_description(folder / MODEL_DIR))}
    split = "validation" if data.folds is None and not len(data.splits["test"]) else "test"
    if not all(map(is_trusted, models)) or not columns_file(folder, split).is_file():
        return
    if "refit" in read_record(folder):
        return
    ensemble = Ensemble(folder)
    if ensemble.input_columns is None or ensemble.trained.needs_table:
        return
    trained_rows = len(data.splits["train"]) * len(read_history(folder, notes=[]))
    work = min(max(_WORK_PER_TRAINED_ROW * trained_rows, _LEAST_WORK), _MOST_WORK)
    if is_timed:
        work = EXPLAINED_ROWS
    rows = min(int(work / len(ensemble.input_columns.columns)), _MOST_ROWS)
    # A row passes through the members of every fold.
    rows = max(rows // data.fold_count, min(rows, _LEAST_ROWS))
    weights = data.splits[split].weights
    usable = len(data.splits[split]) if weights is None else int((weights > 0).sum())
    if rows >= _LEAST_ROWS and usable >= 2:
        write_text(folder / EXPLANATION_FILE, explain_ensemble(ensemble, rows=rows).to_json())
