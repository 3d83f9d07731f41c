"""The table and the sentences that compare several runs, and their union with each."""

from analysis.intervals import Difference
from analysis.io.text import counted, printable
from analysis.report import units
from analysis.report.tables import METRICS, Table, metric_text
from analysis.schema import Results

_MOST_SENTENCES = 4


def runs(results: Results) -> Table | None:
    if not results.runs:
        return None
    first, loss, own = next(iter(results.runs)), results.loss, results.metrics.ensemble
    keys = [
        key for key in ("accuracy", "hamming_loss", "roc_auc", "rmse", "mae", "nll") if key in own
    ]
    entries = [
        (printable(name, 40), len(run.members), run.metrics, run.against.get(first))
        for name, run in results.runs.items()
    ]
    entries.append(("their union", results.size, own, results.runs[first].union))
    losses = {"loss": loss} | (
        {"error": results.task.error_loss} if loss == "cross_entropy" else {}
    )
    rows = [
        [name, str(size), *(metric_text(key, metrics) for key in keys)]
        + [units.difference_text(v, changes[k]) if changes else "" for k, v in losses.items()]
        for name, size, metrics, changes in entries
    ]
    return Table(
        f"Runs on {counted(results.examples, f'{results.split} example')}",
        ["run", "members", *map(METRICS.__getitem__, keys)]
        + [f"change in {units.name(each)}" for each in losses.values()],
        rows,
        "Changes are from the first run, paired by example, with 95% intervals that leave out seed "
        "variance. All other figures are the union's.",
    )


def runs_verdict(results: Results) -> str | None:
    """The run with the lowest loss, against its nearest others."""
    if not results.runs:
        return None
    best, *others = _ranked(results)
    return " ".join(
        _sentence(results, printable(best, 40), name, results.runs[best].against[name]["loss"])
        for name in others[:_MOST_SENTENCES]
    )


def union_verdict(results: Results) -> str | None:
    if not results.runs:
        return None
    best = _ranked(results)[0]
    subject = f"Their union of {results.size} members"
    return _sentence(results, subject, best, results.runs[best].union["loss"])


def _ranked(results: Results) -> list[str]:
    return sorted(results.runs, key=lambda name: results.runs[name].loss)


def _sentence(results: Results, subject: str, other: str, change: Difference) -> str:
    relation = {-1: "beats", 0: "is within noise of", 1: "is worse than"}[change.sign]
    return f"{subject} {relation} {printable(other, 40)}: {units.versus(results.loss, change)}."
