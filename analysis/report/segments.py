"""The tables and the sentence on segments, and on coverage by class."""

from collections.abc import Callable
from functools import partial

from analysis.io.text import counted, printable, quoted
from analysis.report import units
from analysis.report.tables import Table
from analysis.schema import Results
from analysis.segments.figures import Estimate, Segment
from analysis.segments.search import Finding
from analysis.wording import number

_MOST_ROWS, _MOST_SENTENCES = 40, 3
_DEPENDENT = "The rows are not independent, so noise is larger than these figures allow for."


def by_column(results: Results) -> dict[str, Table]:
    """One table for each column of --by."""
    tables = {}
    for name, found in results.segments.items():
        largest = sorted(found, key=lambda each: -each.examples)[:_MOST_ROWS]
        shown = [each for each in found if each in largest]
        note = "With 95% intervals. Every example counts once."
        if results.drift is not None and "coverage" in results.drift.changes:
            note += " The coverage is that of the run's calibration, which `predict` uses."
        elif results.calibration is not None and results.calibration.unseen_only:
            note += " The coverage is that on inputs which training did not have."
        if results.worse_segments is not None and not results.worse_segments.independent:
            note += f" {_DEPENDENT}"
        if len(shown) < len(found):
            note += f" These are the {len(shown)} largest of {len(found)}; --json has all."
        rows = [[printable(each.segment, 40), *_cells(results, each)] for each in shown]
        columns = [printable(name, 40), *_headings(results)]
        tables[f"by {name}"] = Table(f"By {printable(name, 60)}", columns, rows, note)
    return tables


def worse_segments(results: Results) -> Table | None:
    search = results.worse_segments
    if search is None or not search.found:
        return None
    rows = [
        [
            printable(each.segment.column, 40),
            printable(each.segment.segment, 40),
            "biased" if each.worse_in == "bias" else "higher loss",
            *_cells(results, each.segment),
        ]
        for each in search.found
    ]
    note = (
        f"The clearest of {counted(search.searched, 'segment')}, each compared with all other "
        f"examples. Were none worse, any would be named with a chance of at most "
        f"{search.false_alarm:.0%}. Picked as the worst, their figures lean that way."
    )
    return Table(
        "Segments that are worse by more than noise",
        ["column", "segment", "found", *_headings(results)],
        rows,
        note if search.independent else f"{note} {_DEPENDENT}",
        text_columns=3,
    )


def class_coverage(results: Results) -> Table | None:
    if not results.class_coverage or results.uncertainty is None:
        return None
    found, noun = results.class_coverage, results.task.noun
    note = f"With 95% intervals. predict --per class makes the level hold in each {noun}."
    if len(found) > _MOST_ROWS:
        found = sorted(found, key=lambda each: (each.coverage.interval or [1])[-1])[:_MOST_ROWS]
        note += f" These are the {_MOST_ROWS} lowest of {len(results.class_coverage):,}."
    return Table(
        f"Coverage of {100 * results.uncertainty.level:g}% {results.task.regions} by {noun}",
        [noun, "examples", "coverage"],
        [[printable(c.name, 40), f"{c.examples:,}", _text(c.coverage, _share)] for c in found],
        note,
    )


def segments_verdict(results: Results) -> str | None:
    search, sentences = results.worse_segments, []
    if search is not None and search.found:
        sentences = [_sentence(results, each) for each in search.found[:_MOST_SENTENCES]]
    elif search is not None and search.searched:
        segments = counted(search.searched, "segment")
        sentences = [f"None of {segments} is worse than the rest by more than noise."]
    return " ".join([*sentences, *_low_class(results)]) or None


def _low_class(results: Results) -> list[str]:
    """The class whose coverage is furthest under the level, allowing for how many there are."""
    if results.uncertainty is None or not results.class_coverage:
        return []
    level, classes = results.uncertainty.level, results.class_coverage
    lowest = min(classes, key=lambda each: each.chance_at(level))
    if lowest.chance_at(level) * len(classes) > 0.05 or lowest.coverage.mean > level - 0.02:
        return []
    sets, noun = results.task.regions, results.task.noun
    return [
        f"The {100 * level:g}% {sets} cover only {_share(lowest.coverage.mean)} of {noun} "
        f"{quoted(lowest.name)}; predict --per class makes them hold in each {noun}."
    ]


def _sentence(results: Results, found: Finding) -> str:
    segment, loss = found.segment, results.loss
    where = (
        f"Where {quoted(segment.column)} is {printable(segment.segment, 40)} "
        f"({counted(segment.examples, 'example')})"
    )
    if found.worse_in == "bias" and segment.prediction and segment.truth:
        shown, name = _value(results), results.task.compared_name(results.names, results.positive)
        return (
            f"{where}, the predicted {name} is {shown(segment.prediction.mean)} "
            f"against a true {shown(segment.truth.mean)}."
        )
    return (
        f"{where}, the {units.name(loss)} is {units.text(loss, segment.loss.mean)} against "
        f"{units.text(loss, found.others)} elsewhere."
    )


def _headings(results: Results) -> list[str]:
    name = results.task.compared_name(results.names, results.positive)
    compared = [] if name is None else [f"predicted {name}", "true"]
    return ["examples", units.name(results.loss), *compared, "diversity", "coverage"]


def _cells(results: Results, segment: Segment) -> list[str]:
    loss, compared = partial(units.text, results.loss), []
    if segment.prediction is not None:
        compared = [_text(each, _value(results)) for each in (segment.prediction, segment.truth)]
    return [
        f"{segment.examples:,}",
        _text(segment.loss, loss),
        *compared,
        _text(segment.diversity, loss),
        _text(segment.coverage, _share),
    ]


def _value(results: Results) -> Callable[[float], str]:
    return _share if results.task.has_probabilities else number


def _share(value: float) -> str:
    return f"{min(max(value, 0), 1):.1%}"


def _text(estimate: Estimate | None, shown: Callable[[float], str]) -> str:
    if estimate is None:
        return "-"
    if estimate.interval is None:
        return shown(estimate.mean)
    low, high = map(shown, estimate.interval)
    return f"{shown(estimate.mean)} ({low} to {high})"
