"""What the terminal, the notebook and the report all open with, and their tables in order."""

from analysis.io.text import counted, listed, quoted
from analysis.report import segments, tables, task_tables
from analysis.report.drift import column_drift, drift, periods
from analysis.report.runs import runs
from analysis.report.tables import Table
from analysis.report.trees import trees
from analysis.schema import Results
from analysis.wording import number, percent


def subject(results: Results) -> str:
    """What is predicted, and by how many members."""
    if results.task == "regression":
        what = listed(results.names, 4) + " with its spread" * (results.kind == "gaussian")
    else:
        what = f"one of {len(results.names):,} classes: {listed(results.names, 4)}"
        what = f"{quoted(results.target)}, {what}" if results.target else what
    folds = f" in {results.folds} folds" * (results.folds > 1 and results.split != "validation")
    verb = "predicts" if results.size == 1 else "predict"
    of_runs = f" of {len(results.runs)} runs" * bool(results.runs)
    return f"{counted(results.size, 'member')}{of_runs}{folds} {verb} {what}"


def headline(results: Results) -> str:
    """The accuracy or RMSE of the default predictor."""
    metrics = results.metrics.ensemble
    if "rmse" in metrics:
        return f"{results.split.capitalize()} RMSE {number(metrics['rmse'])}"
    return f"{results.split.capitalize()} accuracy {percent(metrics['accuracy'])}"


def every_table(results: Results) -> dict[str, Table]:
    """The tables that apply, in reading order."""
    makers = (
        runs,
        task_tables.quality,
        periods,
        drift,
        column_drift,
        task_tables.targets,
        task_tables.classes,
        task_tables.threshold,
        segments.worse_segments,
        tables.direct_certificates,
        task_tables.coverage,
        segments.class_coverage,
        task_tables.abstention,
        trees,
        tables.decomposition,
        tables.members,
        tables.decisions,
        tables.covariance,
        tables.pac_bayes_certificates,
        tables.training_expression,
    )
    made = {make.__name__: make(results) for make in makers}
    # What was asked for comes last, where a terminal leaves it in view.
    return {name: table for name, table in made.items() if table} | segments.by_column(results)
