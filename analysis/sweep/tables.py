"""A sweep's results as tables: of text for people, and of columns for their code."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from analysis.intervals import Difference
from analysis.io.text import counted
from analysis.report.tables import Table
from analysis.sweep.labels import cells, key_names, last_line, method
from analysis.sweep.results import Estimate, PointResults, Row, SweepResults
from analysis.sweep.stored import ALWAYS_STORED
from analysis.wording import LOSS_NAMES, loss_value


def outcome(change: Difference) -> str:
    return {-1: "better", 0: "within noise", 1: "worse"}[change.sign]


def span(loss: str, change: Difference) -> str:
    return " to ".join(loss_value(loss, end, signed=True) for end in change.interval or []) or "-"


def _with_margin(loss: str, figure: Estimate | None) -> str:
    if figure is None:
        return "-"
    margin = f" ± {loss_value(loss, figure.interval[1] - figure.mean)}" if figure.interval else ""
    return loss_value(loss, figure.mean) + margin


def ranking(results: SweepResults, most: int, brief: bool = False) -> Table:
    """The points, those that may win first, by validation loss."""

    def rank(point: PointResults) -> tuple[bool, bool, float]:
        return point.point != results.winner, point.status != "finished", point.validation_loss

    loss, split = results.loss, results.split
    roles = {results.control: "control", results.winner: "winner"}
    columns = {
        "validation loss": ("validation_loss", loss),
        f"{split} loss": (f"{split}_loss", loss),
    }
    for name, key in results.rates.items():
        columns[f"{split} {name}"] = (key, results.error_loss)
    means = {"member loss": f"{split}_member_loss", "diversity D": diversity_figure(results)}
    if brief or loss != results.member_loss:
        means = {}
    ordered = sorted(results.points, key=rank)
    rows = [
        [
            f"p{point.point:03d}",
            roles.get(point.point, "" if point.status == "finished" else point.status),
            *cells(point.settings, results.keys),
            *(_with_margin(kind, point.figures.get(name)) for name, kind in columns.values()),
            *(
                loss_value(loss, point.figures[n].mean if point.figures else None)
                for n in means.values()
            ),
        ]
        for position, point in enumerate(ordered)
        if position < most or point.point in roles
    ]
    notes = []
    if len(rows) < len(ordered):
        notes.append(f"{len(rows)} of {len(ordered)} points; points.parquet holds all.")
    if len(results.seeds) > 1:
        notes.append(f"Means of {len(results.seeds)} seeds, ± a 95% interval over seeds.")
    if any(row[1] == "stopped" for row in rows):
        notes.append("A stopped point shows its first seed, as ASHA left it.")
    if split == "test":
        notes.append("Choosing by the columns after validation would void the certificate.")
    names = key_names(results.keys)
    headings = ["point", "", *names, *columns, *means]
    return Table(f"Points by validation {LOSS_NAMES[loss]}", headings, rows, " ".join(notes), 2)


def diversity_figure(results: SweepResults) -> str:
    """For cross-entropy, the term that accounts for more of the gain."""
    return f"{results.split}_diversity{'_tight' if results.member_loss == 'cross_entropy' else ''}"


def comparisons(results: SweepResults) -> Table:
    pairs = [
        (method(point.settings, results.keys), "independent", point.against_control, results.loss)
        for point in (results.point(number) for number in results.family)
        if point.against_control
    ]
    pairs.append(("winner", "best single member", results.against_best_member, results.member_loss))
    pairs.append(
        ("ensemble of trials", results.best_trial, results.ensemble.against_winner, results.loss)
    )
    rows = [
        [
            name,
            baseline,
            *_change_cells(loss if key == "loss" else results.error_loss, changes[key]),
        ]
        for key in ("loss", "error")
        for name, baseline, changes, loss in pairs
        if key in changes
    ]
    examples = counted(results.examples[results.split], f"{results.split} example")
    note = (
        f"At the winner's other settings, paired over {examples} and "
        f"{counted(len(results.seeds), 'seed')}. Each interval holds on its own, not all at "
        "once. The best single member is chosen on validation, from the winner and the control. "
        "The ensemble of trials is compared with the winner's best seed, by example alone."
    )
    headings = ["method", "baseline", "loss", "value", "baseline's", "difference", "95% interval"]
    return Table("Paired differences", [*headings, ""], rows, note, text_columns=3)


def _change_cells(loss: str, change: Difference) -> list[str]:
    return [
        LOSS_NAMES[loss],
        loss_value(loss, change.reference + change.mean),
        loss_value(loss, change.reference),
        loss_value(loss, change.mean, signed=True),
        span(loss, change),
        outcome(change),
    ]


def ensemble(results: SweepResults) -> Table:
    trials, split = {trial["trial"]: trial for trial in results.trials}, results.split
    keys = list(dict.fromkeys(["validation_loss", f"{split}_loss"]))
    rows = [
        [name, *cells(results.point(trials[name]["point"]).settings, results.keys)]
        + [loss_value(results.loss, trials[name][key]) for key in keys]
        for name in results.ensemble.trials
    ]
    names = key_names(results.keys)
    whole = [loss_value(results.loss, results.ensemble.figures[key]) for key in keys]
    return Table(
        "The ensemble of trials, in the order chosen",
        ["trial", *names, *(key.replace("_", " ") for key in keys)],
        [*rows, ["together", *[""] * len(names), *whole]],
        "All members count equally. A finished sweep holds them in its folder ensemble, with a "
        "report and certificates of their own.",
    )


def failures(results: SweepResults) -> Table | None:
    failed = [trial for trial in results.trials if trial["status"] == "failed"]
    rows = [[trial["trial"], last_line(trial["error"])] for trial in failed[:50]]
    return Table("Failed trials", ["trial", "cause"], rows, text_columns=2) if rows else None


def point_rows(results: SweepResults) -> Iterator[Row]:
    for point in results.points:
        row: Row = {"point": point.point}
        row |= {key: point.settings.get(key) for key in (*results.keys, *ALWAYS_STORED)}
        row |= {
            "status": point.status,
            "seeds": point.seeds,
            "worker_seconds": point.worker_seconds,
        }
        row |= {"winner": point.point == results.winner, "control": point.point == results.control}
        changes = (point.against_control or {}).items()
        figures = point.figures | {f"{name}_change": change for name, change in changes}
        for name, figure in figures.items():
            low, high = figure.interval or (None, None)
            row |= {name: figure.mean, f"{name}_low": low, f"{name}_high": high}
        yield row


def as_columns(rows: list[Row]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _column(name, [row.get(name) for row in rows]) for name in names})


def _column(name: str, values: list[Any]) -> pa.Array:
    kinds = {type(value) for value in values} - {type(None)}
    if not kinds:
        return pa.nulls(
            len(values), pa.float64() if name.endswith(("_low", "_high")) else pa.utf8()
        )
    if kinds <= {int, float} or kinds in ({bool}, {str}):
        return pa.array(values)
    # Lists, mappings and mixtures become JSON text, which can be grouped by.
    return pa.array([None if value is None else json.dumps(value) for value in values])
