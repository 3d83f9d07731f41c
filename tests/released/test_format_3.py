"""Models and preprocessing of format 3, on the table of 12750eb's samples.

`trees` has a LightGBM member, calendar features, a data summary, columns and an explanation.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import ensemblage

SAMPLES = Path(__file__).with_name("format_3")
NEW = Path(__file__).with_name("12750eb") / "new.csv"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # new.csv has unseen categories.


@pytest.fixture
def trees(tmp_path):
    return shutil.copytree(SAMPLES / "trees", tmp_path / "trees")


def test_trees_give_their_stored_values_sets_and_reasons(trees):
    found = ensemblage.predict(trees, NEW, coverage=0.8, per="class", reasons=2, uncertainty=True)
    found["set"] = found["set"].map(str)
    expected = pd.read_csv(SAMPLES / "trees.csv")
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, check_dtype=False)


def test_the_stored_columns_give_segments(trees):
    then = json.loads((trees / "analysis.json").read_text())
    now = ensemblage.analyze(trees, by="soil").to_dict()
    assert now["metrics"]["ensemble"] == pytest.approx(then["metrics"]["ensemble"])
    assert "clay" in json.dumps(now["segments"])


def test_the_stored_summary_shows_drift(trees):
    rows = pd.read_csv(NEW.with_name("table.csv"))
    found = ensemblage.drift(trees, rows.assign(height=rows["height"] + 100))
    assert "height" in set(found.loc[found["drifted"], "column"])
    assert "soil" not in set(found.loc[found["drifted"], "column"])


@pytest.mark.slow
def test_text_with_columns_gives_its_stored_values():
    stored = pd.read_csv(SAMPLES / "text_with_columns.csv")
    found = ensemblage.predict(SAMPLES / "text_with_columns", stored[["kind", "height", "soil"]])
    pd.testing.assert_frame_equal(found, stored[found.columns], atol=1e-4, check_dtype=False)
