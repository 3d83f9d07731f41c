"""What the terminal, the notebook and the report all open with, and their tables in order."""

from analysis.io.text import counted
from analysis.report import segments, tables, task_tables
from analysis.report.drift import column_drift, drift, periods
from analysis.report.runs import runs
from analysis.report.tables import METRICS, Table, metric_text
from analysis.report.trees import trees
from analysis.schema import Results


def subject(results: Results) -> str:
    """What is predicted, and by how many members."""
    what = results.task.subject(results.names, results.target)
    folds = f" in {results.folds} folds" * (results.folds > 1 and results.split != "validation")
    verb = "predicts" if results.size == 1 else "predict"
    of_runs = f" of {len(results.runs)} runs" * bool(results.runs)
    return f"{counted(results.size, 'member')}{of_runs}{folds} {verb} {what}"


def headline(results: Results) -> str:
    """The first of the task's key metrics, for the default predictor."""
    key = results.task.key_metrics[0]
    value = metric_text(key, results.metrics.ensemble)
    return f"{results.split.capitalize()} {METRICS[key]} {value}"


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
        task_tables.labels,
        task_tables.threshold,
        task_tables.label_thresholds,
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
