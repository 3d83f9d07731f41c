"""Prints an analysis: results to stdout, warnings to stderr."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from analysis.report import tables
from analysis.report.summary import every_table, headline, subject

if TYPE_CHECKING:
    from analysis.result import Analysis


def print_analysis(result: "Analysis", brief: bool = False) -> None:
    """Prints everything or, if `brief`, the results, the verdict and the decomposition."""
    results, console = result.results, _console()
    shown = every_table(results)
    opening = f"{subject(results)}. {headline(results)}"
    console.print(Text(opening, style="bold"), end="\n\n", soft_wrap=not console.is_terminal)
    for name, table in shown.items():
        if not brief or name in ("quality", "targets", "labels"):
            print_table(table)
    for key, sentence in result.verdict.items():
        if not brief or key not in ("gain", "members"):
            console.print(Text(sentence), soft_wrap=not console.is_terminal)
    if brief:
        console.print()
        print_table(shown["decomposition"])
    # Training has already said what it found in the data.
    print_warnings(result, without="training_data" if brief else None)


def print_table(table: tables.Table) -> None:
    # Every cell is Text, so that brackets and colons in users' names are never markup.
    console = _console()
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.columns):
        is_text = index < table.text_columns
        width = None if is_text else max(len(row[index]) for row in table.rows)
        justify: JustifyMethod = "left" if is_text else "right"
        grid.add_column(Text(heading), justify=justify, overflow="fold", min_width=width)
    for row in table.rows:
        grid.add_row(*map(Text, row))
    console.print(Text(table.title, style="bold"))
    console.print(grid)
    if table.note:
        console.print(Text(table.note, style="dim"), soft_wrap=not console.is_terminal)
    console.print()


def print_warnings(result: "Analysis", without: str | None = None) -> None:
    console = _console(stderr=True)
    for warning in result.warnings:
        if warning["code"] != without:
            line = Text.assemble(("Warning: ", "yellow"), warning["message"])
            console.print(line, soft_wrap=not console.is_terminal)


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:
        console.width = 200  # A log file has no edge to wrap at.
    return console
