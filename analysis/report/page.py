"""The page that every report is laid out on. All text is escaped; nothing is fetched."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from analysis.io.redaction import redact
from analysis.report.tables import Table


@dataclass(frozen=True)
class Chart:
    """A picture, as the data URI that `charts.draw` returns."""

    title: str
    image: str
    caption: str = ""


@dataclass(frozen=True)
class Section:
    """The `leading` tables, charts two to a row, and further tables.

    Entries that are None are left out.
    A `folded` section shows only its title until it is opened, and so does each of the `details`.
    """

    title: str
    intro: str = ""
    charts: list[Chart | None] = field(default_factory=list)
    tables: list[Table | None] = field(default_factory=list)
    details: list[Table | None] = field(default_factory=list)
    leading: list[Table | None] = field(default_factory=list)
    folded: bool = False

    @property
    def has_content(self) -> bool:
        return any([*self.leading, *self.charts, *self.tables, *self.details])


def render_page(
    *,
    title: str,
    subtitle: str,
    figures: list[tuple[str, str]],
    verdict: list[tuple[str, str]],
    warnings: list[str],
    sections: list[Section],
    config: str = "",
) -> str:
    """A whole report. `figures` are (value, label) and `verdict` is (question, answer).

    Answers to the same question stand together.
    """
    answers: dict[str, list[str]] = {}
    for question, answer in verdict:
        answers.setdefault(question, []).append(answer)
    return render(
        "page.html",
        title=title,
        subtitle=subtitle,
        figures=figures,
        verdict=list(answers.items()),
        warnings=warnings,
        config=redact(config, mask="***"),
        sections=[each for each in sections if each.has_content],
    )


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("analysis.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
