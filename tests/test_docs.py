"""Holds the manual to the code."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

import ensemblage
from orchestrator.cli.app import app
from orchestrator.config.messages import config_keys

PROJECT = Path(__file__).resolve().parents[1]
README = PROJECT / "README.md"
MANUAL = [README, *sorted((PROJECT / "docs").glob("*.md"))]
REFERENCE = sorted((PROJECT / "docs/reference").glob("*.md"))
COMMANDS = typer.main.get_command(app).commands

every_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


def read(file):
    return file.read_text(encoding="utf-8")


def test_the_reference_is_current():
    expected = runpy.run_path(str(PROJECT / "docs/generate.py"))["pages"]()
    found = {page.name: read(page) for page in REFERENCE}
    assert found == expected, "Run: python docs/generate.py"


@pytest.mark.parametrize("page", MANUAL + REFERENCE, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(file).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@every_page
def test_the_commands_and_flags_in_examples_exist(page):
    for line in re.findall(r"^ensemblage (.*)", read(page), re.MULTILINE):
        name, *words = shlex.split(line.removesuffix("\\"), comments=True)
        if "--" in words:  # What follows is the command that `submit` sends.
            at = words.index("--")
            check_flags(words[at + 1], words[at + 2 :])
            words = words[:at]
        check_flags(name, words)


def check_flags(command, words):
    known = {flag for each in COMMANDS[command].params for flag in each.opts + each.secondary_opts}
    assert {word for word in words if word.startswith("--")} <= known


@every_page
def test_the_config_keys_that_are_named_exist(page):
    keys = {key for key, _ in config_keys()}
    sections = "|".join({key.partition(".")[0] for key in keys})
    # Python examples call methods of an `ensemble`, and files have names such as train.csv.
    text = re.sub(r"```python\n.*?```", "", read(page), flags=re.DOTALL)
    named = re.findall(rf"(?<![\w/.-])(?:{sections})\.(?!csv|json|md|py)[a-z_0-9]+\b(?![(.])", text)
    assert set(named) - keys == set()


@every_page
def test_the_source_files_that_are_named_exist(page):
    folders = "analysis|benchmarks|configs|docs|members|orchestrator|tests"
    named = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/]+\.(?:py|yaml)", read(page))
    assert [name for name in named if not (PROJECT / name).is_file()] == []


def test_the_pages_that_the_code_points_to_exist():
    folders = ["analysis", "benchmarks", "configs", "ensemblage", "members", "orchestrator"]
    files = [file for folder in folders for file in (PROJECT / folder).rglob("*.*")]
    texts = [read(file) for file in files if file.suffix in (".py", ".yaml")]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (PROJECT / name).is_file()] == []


def test_the_readme_lists_every_page():
    names = [page.relative_to(PROJECT).as_posix() for page in MANUAL[1:] + REFERENCE]
    assert [name for name in names if name not in read(README)] == []


def test_every_command_and_public_function_is_listed():
    api = read(PROJECT / "docs/api.md")
    functions = re.findall(r"^\| `ensemblage\.(\w+)\(", api, re.MULTILINE)
    assert sorted(functions) == sorted(ensemblage.__all__)
    assert [name for name in COMMANDS if not re.search(rf"`{name}[ `]", api)] == []
