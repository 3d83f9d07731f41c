"""Writes docs/reference/ from the code: python docs/generate.py"""

import dataclasses
import importlib
import inspect
import itertools
import json
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

import ensemblage
from analysis import diagnostics
from analysis.bounds.certificates import Certificate, Certificates
from analysis.ensemble_analysis import EnsembleAnalysis
from analysis.explanation.result import Explanation
from analysis.provenance import Repeats
from analysis.schema import Results
from analysis.storage import PredictionWriter, read_predictions
from analysis.sweep.results import SweepResults
from orchestrator.cli.app import app
from orchestrator.config import files
from orchestrator.config.messages import config_keys
from orchestrator.predict import Ensemble

FOLDER = Path(__file__).parent / "reference"
NOTE = "<!-- Written from the code by docs/generate.py. Change the code, and run that. -->"
FORMATS = {
    "The run folder": "analysis.io.run_folder",
    "Predictions": "analysis.storage",
    "The model": "members.ensemble",
    "Checkpoints": "orchestrator.training.checkpoints",
    "The sweep folder": "analysis.sweep.stored",
}
# In a docstring: a title such as "Args:", and the indented lines under it.
SECTION = re.compile(r"^([A-Z][\w .]*):\n((?:    .*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^    (\S.*?): (.*(?:\n        .*)*)", re.MULTILINE)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        plain = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(plain)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def code(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split(", "))


def described(subject: Any) -> str:
    """Its docstring as Markdown, with a table for each section."""

    def section(found: re.Match[str]) -> str:
        title, body = found.groups()
        if title == "Returns":
            return f"Returns: {' '.join(body.split())}\n"
        rows = [(code(names), meaning) for names, meaning in ENTRY.findall(body)]
        return table([title, "Meaning"], rows) + "\n"

    return SECTION.sub(section, inspect.getdoc(subject) or "").strip()


def config_page() -> Iterator[str]:
    def row(key: str, field: Any) -> list[str]:
        default = "required"
        if not field.is_required():
            default = "`" + json.dumps(field.default).replace('"', "") + "`"
        meaning = re.sub(r"\]\((?=[\w-]+\.md)", "](../", field.description)
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of {code(', '.join(typing.get_args(field.annotation)))}."
        return [code(key), default, meaning]

    yield "# Config keys"
    yield (
        "A config is a YAML file, or the name of one in [configs/](../../configs). Defaults apply "
        "first, then the file, then the command line's `key=value` words."
    )
    yield described(files).partition("\n\n")[2]
    for name, keys in itertools.groupby(config_keys(), lambda entry: entry[0].partition(".")[0]):
        yield f"## {name}"
        yield table(["Key", "Default", "Meaning"], itertools.starmap(row, keys))


def commands_page() -> Iterator[str]:
    yield "# Commands"
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        arguments, rows = [], []
        for parameter in command.params:
            shown = parameter.metavar or ""
            if parameter.param_type_name == "argument":
                shown = shown or f"[{parameter.name.upper()}]"
                arguments.append(shown)
            else:
                shown = f"{' / '.join(parameter.opts + parameter.secondary_opts)} {shown}".strip()
            default = "required" if parameter.required else ""
            if parameter.default is not None and parameter.default is not False:
                default = f"`{parameter.default}`"
            rows.append([f"`{shown}`", default, parameter.help or ""])
        yield f"## {name}"
        yield "    " + " ".join(["ensemblage", name, "[OPTIONS]", *arguments])
        yield inspect.cleandoc(command.help)
        yield table(["Argument", "Default", "Meaning"], rows)


def python_page() -> Iterator[str]:
    subjects: dict[str, Callable[..., Any]] = {
        f"ensemblage.{name}": getattr(ensemblage, name) for name in ensemblage.__all__
    }
    subjects |= {
        "ensemble.predict": Ensemble.predict,
        "ensemble.outputs": Ensemble.outputs,
        "analysis.assess": EnsembleAnalysis.assess,
        "analysis.storage.PredictionWriter": PredictionWriter,
        "writer.write": PredictionWriter.write,
        "analysis.storage.read_predictions": read_predictions,
    }
    yield "# Python functions"
    yield "[The public interface](../api.md#python) says what they return."
    for name, subject in subjects.items():
        parameters = [
            each.replace(annotation=each.empty)
            for each in inspect.signature(subject).parameters.values()
            if each.name != "self"
        ]
        yield f"## {name}"
        yield f"`{name.rpartition('.')[2]}{inspect.Signature(parameters)}`"
        yield described(subject)


def records_in(annotation: Any) -> list[type]:
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return [annotation]
    return [record for part in typing.get_args(annotation) for record in records_in(part)]


def json_record(record: type) -> tuple[str, list[type]]:
    """Its section, and the records that it holds.

    The keys are its fields, unless its docstring lists other "JSON keys".
    """
    text = inspect.getdoc(record) or ""
    if text.startswith(f"{record.__name__}("):  # What dataclass puts for a missing docstring.
        text = ""
    sections = {title: ENTRY.findall(body) for title, body in SECTION.findall(text)}
    entries = sections.get("JSON keys")
    if entries is None:
        entries = sections.get("Attributes", [])
        named = {name for names, _ in entries for name in names.split(", ")}
        others = [each.name for each in dataclasses.fields(record) if each.name not in named]
        entries = [(name, "") for name in others] + entries
    hints, rows, held, plain = typing.get_type_hints(record), [], [], []
    for names, meaning in entries:
        inner = [each for name in names.split(", ") for each in records_in(hints.get(name))]
        # The keys of Certificates stand among those of Results.
        inner = [each for each in dict.fromkeys(inner) if each is not Certificates]
        links = [f"[{each.__name__}](#{each.__name__.lower()})" for each in inner]
        if links:
            rows.append([code(names), f"{meaning} See {', '.join(links)}."])
        elif meaning:
            rows.append([code(names), meaning])
        else:
            plain.append(names)
        held += inner
    parts = [f"## {record.__name__}", SECTION.sub("", text).strip()]
    if rows:
        parts.append(table(["Key", "Meaning"], rows))
    if plain:
        parts.append(f"{'Further keys' if rows else 'Keys'}: {code(', '.join(plain))}.")
    return "\n\n".join(filter(None, parts)), held


def json_page() -> Iterator[str]:
    yield "# JSON keys"
    yield (
        "`analyze --json` and `evaluate --json` print [Results](#results), as does a run's "
        "`analysis.json`. A sweep gives [SweepResults](#sweepresults), `explain --json` an "
        "[Explanation](#explanation), and `drift --json` its `columns` as "
        "[ColumnDrift](#columndrift). [Warnings](#warnings) have stable codes."
    )
    records = [Results, Certificate, Repeats, SweepResults, Explanation]
    for record in records:  # The list grows as further records are found.
        section, held = json_record(record)
        yield section
        for inner in held:
            if inner.__name__ not in {each.__name__ for each in records}:
                records.append(inner)
    yield "## Warnings"
    yield described(diagnostics)


def formats_page() -> Iterator[str]:
    yield "# Stored formats"
    yield "Each carries a version. Every older one opens, and a newer one is refused."
    for title, module in FORMATS.items():
        yield f"## {title}"
        yield described(importlib.import_module(module))


def pages() -> dict[str, str]:
    parts = {
        "commands.md": commands_page(),
        "config.md": config_page(),
        "formats.md": formats_page(),
        "json.md": json_page(),
        "python.md": python_page(),
    }
    return {name: "\n\n".join([NOTE, *filter(None, each)]) + "\n" for name, each in parts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
