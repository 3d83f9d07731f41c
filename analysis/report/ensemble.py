"""The report on one ensemble: what goes where."""

from typing import Any

from analysis.explanation.result import Explanation
from analysis.io.text import counted, printable
from analysis.report import plots, task_plots, uncertainty_plots, units
from analysis.report.column_tables import drivers
from analysis.report.explanation import explanation_section
from analysis.report.page import Section, render_page
from analysis.report.summary import every_table, headline, subject
from analysis.report.tables import METRICS, Table, metric_text
from analysis.report.task_tables import baseline_name
from analysis.report.verdict import verdict
from analysis.schema import Results
from analysis.wording import confidence

QUALITY, DRIVERS, FAILURES = "How good is it?", "What drives it?", "Where does it fail?"
CERTAINTY, GAIN = "How sure is it?", "What did the ensemble gain?"
QUESTIONS = {
    "runs": "Which run is best?",
    "union": "Is their union better?",
    "quality": QUALITY,
    "baselines": QUALITY,
    "weights": QUALITY,
    "threshold": QUALITY,
    "drift": "Has it drifted?",
    "drivers": DRIVERS,
    "segments": FAILURES,
    "risk": CERTAINTY,
    "coverage": CERTAINTY,
    "abstention": CERTAINTY,
    "trees": GAIN,
    "gain": GAIN,
    "members": GAIN,
}
"""For each sentence of the verdict, in the order in which the model's owner asks."""


def report_page(
    results: Results,
    explanation: Explanation | None,
    warnings: list[dict[str, str]],
    history: list[dict[str, Any]],
    run: dict[str, Any],
) -> str:
    answers = verdict(results)
    answers["quality"] = _quality(results)
    if explanation is not None:
        answers["drivers"] = drivers(explanation)
    asked = sorted(answers, key=list(QUESTIONS).index)
    return render_page(
        title=printable(results.name, 120),
        subtitle=f"{subject(results)}.",
        figures=_key_figures(results),
        verdict=[(QUESTIONS[key], answers[key]) for key in asked],
        warnings=[warning["message"] for warning in warnings],
        sections=_sections(results, explanation, history, run),
        config=run.get("config", ""),
    )


def _quality(results: Results) -> str:
    sentence = f"{headline(results)}, on {counted(results.examples, 'example')}"
    periods = {name: list(map(printable, span)) for name, span in (results.periods or {}).items()}
    if results.drift is None and results.split in periods:
        sentence += " from {} to {}".format(*periods[results.split])
    if results.split != "train" and "train" in periods:
        sentence += ". Its training rows are from {} to {}".format(*periods["train"])
    return f"{sentence}."


def _sections(
    results: Results,
    explanation: Explanation | None,
    history: list[dict[str, Any]],
    run: dict[str, Any],
) -> list[Section]:
    found = every_table(results)

    def tables(*names: str) -> list[Table | None]:
        return [found.get(name) for name in names]

    return [
        Section(
            QUALITY,
            tables=tables(
                "runs",
                "quality",
                "periods",
                "drift",
                "targets",
                "labels",
                "threshold",
                "label_thresholds",
            ),
        ),
        Section(DRIVERS) if explanation is None else explanation_section(DRIVERS, explanation),
        Section(
            FAILURES,
            charts=[task_plots.confusion(results), task_plots.roc(results)],
            leading=tables(
                *(f"by {name}" for name in results.segments), "worse_segments", "column_drift"
            ),
            tables=tables("classes", "class_coverage"),
        ),
        Section(
            CERTAINTY,
            charts=[
                uncertainty_plots.abstention(results),
                uncertainty_plots.reliability(results),
                uncertainty_plots.error_by_spread(results),
            ],
            tables=tables("coverage", "direct_certificates"),
            details=tables("abstention"),
        ),
        Section(
            GAIN,
            charts=[
                plots.size_curve(results),
                plots.contributions(results),
                plots.decomposition(results),
                plots.pairwise(results),
            ],
            tables=tables("trees", "members", "decomposition"),
            details=tables("decisions"),
        ),
        Section(
            "Training",
            charts=plots.training(results, history, run.get("best_epoch")),
            tables=[_timing(run)],
            folded=True,
        ),
        Section(
            "PAC-Bayes bounds and other detail",
            charts=[
                *(plots.certificates(results, loss) for loss in reversed(results.losses)),
                uncertainty_plots.split(results),
            ],
            tables=tables("pac_bayes_certificates", "training_expression", "covariance"),
            folded=True,
        ),
    ]


def _key_figures(results: Results) -> list[tuple[str, str]]:
    keys = results.task.key_metrics
    own, lead = results.metrics.ensemble, results.certificates.lead
    figures = [(metric_text(k, own), f"{results.split} {METRICS[k]}") for k in keys if k in own]
    if results.baselines:
        name, best = min(results.baselines.items(), key=lambda item: item[1].loss)
        label = f"{METRICS[keys[0]]} of {baseline_name(name)}"
        figures.append((metric_text(keys[0], best.metrics), label))
    elif results.size > 1:
        member = results.metrics.members[results.main.best]
        label = f"{METRICS[keys[0]]} of the best member by {units.name(results.loss)}"
        figures.append((metric_text(keys[0], member), label.removesuffix(" by RMSE")))
    if lead:
        unseen = "on unseen inputs, " if results.certificates.many_repeats else ""
        label = f"{units.name(lead.loss)}, {unseen}at {confidence(results.delta)} confidence"
        figures.append((f"≤ {units.text(lead.loss, lead.bound)}", label))
    what = results.task.regions
    if results.drift:
        if change := results.drift.changes.get("coverage"):
            label = f"covered by the run's {100 * results.drift.level:g}% {what}"
            figures.append((f"{change.reference + change.mean:.1%}", label))
    elif (uncertainty := results.uncertainty) and results.split == "test":
        figures += [
            (f"{each.observed:.1%}", f"covered by {100 * each.level:g}% {what}")
            for each in uncertainty.coverage
            if each.level == uncertainty.level
        ]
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
