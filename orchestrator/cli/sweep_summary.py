"""Prints a sweep's plan, and its verdict."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from analysis.io.run_folder import trial_name
from analysis.io.text import counted
from analysis.report.tables import Table
from analysis.sweep.labels import cells, key_names
from analysis.sweep.stored import DIVERSITY, Trial
from orchestrator.cli.summary import print_table, print_warnings

if TYPE_CHECKING:
    from analysis.sweep.api import SweepAnalysis
    from orchestrator.sweep.placement import Placement
    from orchestrator.sweep.space import Space

_MOST_ROWS = 10


def print_verdict(result: "SweepAnalysis", without: str | None = None) -> None:
    """`without` is the code of a warning that the user has already seen."""
    from analysis.sweep.tables import ranking
    from analysis.sweep.verdict import QUESTIONS

    console = Console(highlight=False)
    print_table(ranking(result.results, _MOST_ROWS, brief=True))
    for key, question in QUESTIONS.items():
        answer = Text.assemble((question, "bold"), " ", result.verdict[key])
        console.print(answer, soft_wrap=not console.is_terminal)
    print_warnings(result, without)


def print_plan(space: "Space", placement: "Placement", packs: list[list[Trial]]) -> None:
    sweep, seeds = space.sweep, space.seeds
    kinds = dict.fromkeys(placement.resources(point) for point in space.extremes)
    points = len(space.points) or sweep.sample_count
    title = f"{counted(points * len(seeds), 'trial')}: {counted(points, 'point')} and "
    title += counted(len(seeds), "seed")
    notes = [f"Up to {placement.slots(resources)} at once of {resources}." for resources in kinds]
    if sweep.asha:
        notes.append("ASHA compares each point's first seed; the others run if it finishes.")
    diversities = space.dimensions.get(DIVERSITY)
    if not (sweep.strategy == "grid" and 0 in (diversities or [space.points[0][DIVERSITY]])):
        notes.append(f"The winner's independent control may add {counted(len(seeds), 'trial')}.")
    stacks = [pack for pack in packs if len(pack) > 1]
    numbers = {trial.name: str(at) for at, pack in enumerate(stacks, 1) for trial in pack}
    if stacks:
        notes.append(
            f"{len(numbers)} trials train in {counted(len(stacks), 'pack')}, each on the resources "
            "of one."
        )
    rows = []
    for number, point in enumerate(space.points):
        for seed in seeds:
            name, resources = trial_name(number, seed), str(placement.resources(point))
            rows.append([name, resources, numbers.get(name, "-"), *cells(point, space.keys)])
    if rows:
        columns = ["trial", "resources", "pack", *key_names(space.keys)]
        print_table(Table(title, columns, rows, " ".join(notes), text_columns=2))
    else:
        print(f"{title}. Optuna picks each point from the results so far.", *notes)
