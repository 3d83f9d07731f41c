"""The report on one ensemble: what goes where."""

import math
from typing import Any

from analysis.io.text import counted, printable
from analysis.report import plots, uncertainty_plots
from analysis.report.page import Section, render_page
from analysis.report.tables import Table, every_table, repeats_caveat
from analysis.report.verdict import verdict
from analysis.schema import Results
from analysis.wording import LOSS_NAMES, confidence, number, percent

QUESTIONS = {
    "baselines": "Does it beat simpler models?",
    "risk": "How bad can it be?",
    "gain": "Does it beat one model?",
    "members": "Which members matter?",
}


def report_page(
    results: Results,
    warnings: list[dict[str, str]],
    history: list[dict[str, Any]],
    run: dict[str, Any],
) -> str:
    tables = every_table(results)
    certified = [plots.certificates(results, loss) for loss in reversed(results.losses)]
    sections = [
        Section("Baselines", tables=[tables.get("baselines")]),
        Section(
            "Where the gain comes from",
            charts=[plots.decomposition(results), plots.pairwise(results)],
            tables=[
                tables.get(name) for name in ("decomposition", "targets", "against_best_member")
            ],
        ),
        Section(
            "Training",
            charts=plots.training(results, history, run.get("best_epoch")),
            tables=[_timing(run), tables.get("training_expression")],
        ),
        Section(
            "Certificates",
            repeats_caveat(results)
            or "Upper bounds on the loss on new data from the same source as the test examples.",
            charts=certified,
            tables=[tables.get("direct_certificates"), tables.get("pac_bayes_certificates")],
        ),
        Section(
            "Members and size",
            charts=[plots.size_curve(results), plots.contributions(results)],
            tables=[tables["members"], tables.get("decisions")],
        ),
        Section(
            "Uncertainty",
            charts=[
                uncertainty_plots.reliability(results),
                uncertainty_plots.error_by_spread(results),
                uncertainty_plots.split(results),
            ],
        ),
    ]
    outputs = len(results.names)
    what = counted(outputs, "target") if results.task == "regression" else f"{outputs:,} classes"
    examples = counted(results.examples, f"{results.split} example")
    return render_page(
        title=printable(results.name, 120),
        subtitle=f"{counted(results.size, 'member')}, {what}, {examples}",
        figures=_key_figures(results),
        verdict=[(QUESTIONS[key], sentence) for key, sentence in verdict(results).items()],
        warnings=[warning["message"] for warning in warnings],
        sections=sections,
        config=run.get("config", ""),
    )


def _key_figures(results: Results) -> list[tuple[str, str]]:
    metrics, lead, loss = results.metrics, results.certificates.lead, results.loss
    sure = f"at {confidence(results.delta)} confidence"
    if results.certificates.many_repeats:
        sure = f"on unseen inputs, {sure}"
    if results.task == "regression":
        figures = [
            (number(metrics.ensemble["rmse"]), f"{results.split} RMSE"),
            (number(min(each["rmse"] for each in metrics.members)), "best single member"),
        ]
        if lead:
            figures.append((f"≤ {number(math.sqrt(lead.bound))}", f"RMSE, {sure}"))
    else:
        figures = [
            (percent(metrics.ensemble["accuracy"]), f"{results.split} accuracy"),
            (percent(max(each["accuracy"] for each in metrics.members)), "best single member"),
        ]
        if lead:
            figures.append((f"≤ {percent(lead.bound)}", f"error rate, {sure}"))
    loss = results.point_loss
    parts = results.losses[loss]
    if results.size > 1 and parts.member_mean > 0:
        change = parts.ensemble / parts.member_mean - 1
        figures.append((f"{change:+z.1%}", f"{LOSS_NAMES[loss]} vs mean member"))
    return figures


def _timing(run: dict[str, Any]) -> Table | None:
    timing = run.get("timing")
    if not isinstance(timing, dict):
        return None
    layout = [
        ("seconds", "seconds", "{:,.1f}"),
        ("examples_per_second", "examples per second", "{:,.0f}"),
        ("data_share", "data", "{:.0%}"),
        ("compute_share", "compute", "{:.0%}"),
        ("exchange_share", "exchange", "{:.0%}"),
    ]
    cells = {
        heading: form.format(timing[key])
        for key, heading, form in layout
        if isinstance(timing.get(key), int | float)
    }
    if isinstance(run.get("workers"), list):
        devices = {str(each.get("device")) for each in run["workers"] if isinstance(each, dict)}
        cells = {"devices": ", ".join(sorted(devices)), "workers": str(len(run["workers"]))} | cells
    note = "Data, compute and exchange are fractions of a training step's time."
    return Table("Speed", list(cells), [list(cells.values())], note) if cells else None
