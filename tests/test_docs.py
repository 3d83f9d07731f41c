"""Holds the manual to the code. Run this file to rewrite the tables of docs/config.md."""

import itertools
import json
import re
import typing
from pathlib import Path

import pytest

import ensemblage
from orchestrator.config.messages import config_keys

PROJECT = Path(__file__).resolve().parents[1]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
REFERENCE = PROJECT / "docs/config.md"
MARK = "<!-- From here on, written from the schema by: python tests/test_docs.py -->\n"


def row(key, field):
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    meaning = field.description
    if typing.get_origin(field.annotation) is typing.Literal:
        meaning += f" One of {', '.join(f'`{v}`' for v in typing.get_args(field.annotation))}."
    return f"| `{key}` | {default.replace(chr(34), '')} | {meaning} |\n"


def reference():
    def section(entry):
        return entry[0].partition(".")[0]

    return "".join(
        f"\n## {name}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        + "".join(itertools.starmap(row, entries))
        for name, entries in itertools.groupby(config_keys(), section)
    )


def test_the_config_reference_matches_the_schema():
    assert REFERENCE.read_text().partition(MARK)[2] == reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_every_public_function_is_listed():
    listed = re.findall(r"^\| `ensemblage\.(\w+)\(", (PROJECT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(ensemblage.__all__)


if __name__ == "__main__":
    REFERENCE.write_text(REFERENCE.read_text().partition(MARK)[0] + MARK + reference())
