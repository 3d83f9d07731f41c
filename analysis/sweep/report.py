"""The report on a sweep: what goes where."""

from collections import Counter

from analysis.io.text import counted, printable
from analysis.report.page import Section, render_page
from analysis.sweep import plots, tables
from analysis.sweep.facts import Facts, point_of
from analysis.sweep.labels import outcome
from analysis.sweep.stored import L2, SIZE
from analysis.sweep.verdict import QUESTIONS
from analysis.wording import LOSS_NAMES, number, percent

_MOST_ROWS = 100


def report_page(facts: Facts, config: str) -> str:
    sections = [
        Section(
            "Joint against independent training",
            "Every method has the winner's other settings, the same seeds and the same examples.",
            charts=plots.by_method(facts),
            tables=[tables.comparisons(facts)],
        ),
        Section(
            "The whole sweep",
            charts=[
                plots.against_diversity(facts, SIZE),
                plots.against_diversity(facts, L2),
                plots.loss_against_compute(facts),
                *plots.diversity_against_gap(facts),
            ],
            tables=[tables.ranking(facts, _MOST_ROWS), tables.failures(facts)],
        ),
    ]
    statuses = Counter(trial["status"] for trial in facts["trials"])
    odd = ", ".join(f"{count} {name}" for name, count in statuses.items() if name != "finished")
    trials = counted(len(facts["trials"]), "trial") + (f" ({odd})" if odd else "")
    examples = " and ".join(f"{count:,} {split}" for split, count in facts["examples"].items())
    return render_page(
        title=printable(facts["name"], 120),
        subtitle=f"A sweep of {counted(len(facts['points']), 'point')} and "
        f"{counted(len(facts['seeds']), 'seed')}: {trials}, {examples} examples",
        figures=_key_figures(facts),
        verdict=[(question, facts["verdict"][key]) for key, question in QUESTIONS.items()],
        warnings=[warning["message"] for warning in facts["warnings"]],
        sections=sections,
        config=config,
    )


def _key_figures(facts: Facts) -> list[tuple[str, str]]:
    split, own = facts["split"], point_of(facts, facts["winner"])["figures"]
    figures = [
        (number(own[f"{split}_loss"]["mean"]), f"winner's {split} {LOSS_NAMES[facts['loss']]}")
    ]
    if accuracy := own.get(f"{split}_accuracy"):
        figures.append((percent(accuracy["mean"]), f"winner's {split} accuracy"))
    joint = facts["best_joint"]
    comparisons = {
        "joint against independent": joint is not None
        and point_of(facts, joint)["against_control"],
        "against the best single member": facts["against_best_member"],
    }
    for label, changes in comparisons.items():
        if changes and (change := changes["loss"])["reference"] > 0:
            share = change["mean"] / change["reference"]
            figures.append((f"{share:+.1%}", f"loss, {label}: {outcome(change)}"))
    return figures
