"""The layout of a sweep's report."""

from collections import Counter

from analysis.io.text import counted, printable
from analysis.report.page import Section, render_page
from analysis.sweep import plots, tables
from analysis.sweep.results import SweepResults
from analysis.sweep.stored import L2, SIZE
from analysis.sweep.verdict import QUESTIONS
from analysis.wording import LOSS_NAMES, number, percent

_MOST_ROWS = 100


def report_page(
    results: SweepResults, verdict: dict[str, str], warnings: list[str], config: str
) -> str:
    sections = [
        Section(
            "Joint against independent training",
            "Every method has the winner's other settings, the same seeds and the same examples.",
            charts=plots.by_method(results),
            tables=[tables.comparisons(results)],
        ),
        Section("An ensemble of trials", tables=[tables.ensemble(results)]),
        Section(
            "The whole sweep",
            charts=[
                plots.against_diversity(results, SIZE),
                plots.against_diversity(results, L2),
                plots.loss_against_compute(results),
                *plots.diversity_against_gap(results),
            ],
            tables=[tables.ranking(results, _MOST_ROWS), tables.failures(results)],
        ),
    ]
    statuses = Counter(trial["status"] for trial in results.trials)
    odd = ", ".join(f"{count} {name}" for name, count in statuses.items() if name != "finished")
    trials = counted(len(results.trials), "trial") + (f" ({odd})" if odd else "")
    examples = " and ".join(f"{count:,} {split}" for split, count in results.examples.items())
    return render_page(
        title=printable(results.name, 120),
        subtitle=f"A sweep of {counted(len(results.points), 'point')} and "
        f"{counted(len(results.seeds), 'seed')}: {trials}, {examples} examples",
        figures=_key_figures(results),
        verdict=[(question, verdict[key]) for key, question in QUESTIONS.items()],
        warnings=warnings,
        sections=sections,
        config=config,
    )


def _key_figures(results: SweepResults) -> list[tuple[str, str]]:
    split, own = results.split, results.point(results.winner).figures
    figures = [(number(own[f"{split}_loss"].mean), f"winner's {split} {LOSS_NAMES[results.loss]}")]
    for name, key in results.rates.items():
        figures.append((percent(own[key].mean), f"winner's {split} {name}"))
    joint = results.best_joint
    comparisons = {
        "joint against independent": None
        if joint is None
        else results.point(joint).against_control,
        "against the best single member": results.against_best_member,
        "ensemble of trials against the winner": results.ensemble.against_winner,
    }
    for label, changes in comparisons.items():
        if changes and (change := changes["loss"]).reference > 0:
            fraction = change.mean / change.reference
            figures.append((f"{fraction:+.1%}", f"loss, {label}: {tables.outcome(change)}"))
    return figures
