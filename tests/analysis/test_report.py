import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from analysis import analyze
from analysis.api import analyze_run
from analysis.report.summary import every_table
from tests.analysis.synthetic import classifiers, run_folder

MARKUP = ["<script>x</script>", '"><b>&amp;', r"$\x$ {{7*7}}", "a\x1b[2J\x00b"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links, self.charts = set(), "", [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]
        if tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.charts[dict(attributes)["alt"]] = ElementTree.fromstring(svg)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = run_folder(tmp_path_factory.mktemp("run"), size=4, members=MARKUP, names=MARKUP[:3])
    (folder / "run.json").write_text(json.dumps({"name": MARKUP[0], "warnings": [MARKUP[1]]}))
    (folder / "config.yaml").write_text(f"uri: http://me:secret@host\nsource: {MARKUP[0]}")
    result = analyze_run(folder)
    return result, Page((folder / "report.html").read_text(encoding="utf-8"))


def test_the_report_opens_with_the_verdict_and_has_every_plot(run):
    result, page = run
    for answer in result.verdict.values():
        assert page.text.index(answer) < page.text.index("Decomposition")
    assert set(page.charts) >= {
        "Decomposition",
        "Loss by epoch",
        "Certified error rate",
        "Loss against ensemble size",
        "Pairwise diversity",
        "Reliability",
        "Confusion matrix",
        "Error against abstention",
    }
    assert "no guarantee" in page.text


def test_the_report_shows_the_config_without_passwords(run):
    assert "uri: http://me:***@host" in run[1].text


def test_the_report_fetches_nothing(run):
    assert run[1].links and all(link.startswith("data:") for link in run[1].links)
    assert "url(" not in run[1].text and "link" not in run[1].tags


def test_names_stay_text_in_the_page_the_charts_and_the_notebook(run):
    result, page = run
    drawn = "".join(page.charts["What each member adds"].itertext())
    assert all(name in page.text and name in drawn for name in MARKUP[:3])
    for each in (page, Page(result._repr_html_())):
        assert not each.tags & {"script", "b"} and MARKUP[1] in each.text
        assert "\x1b" not in each.text


def test_a_regression_report(tmp_path):
    analyze_run(run_folder(tmp_path, targets=2), target_range=(0, 10))
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert {"Certified RMSE", "Error against abstention", "Error against disagreement"} < set(
        page.charts
    )
    assert "Reliability" not in page.charts and "name 1" in page.text
    drawn = "".join(text for chart in page.charts.values() for text in chart.itertext())
    assert "squared loss" not in page.text + drawn


def test_the_practical_parts_come_first_and_pac_bayes_is_folded(tmp_path):
    analyze_run(run_folder(tmp_path, classes=2, target="churned"))
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    parts = ["churned", "ROC AUC", "<h2>Where does it fail?", "Prediction sets"]
    parts += ["Certificates on test", "Decomposition", "<details>", "PAC-Bayes certificates"]
    places = [html.index(part) for part in parts]
    assert places == sorted(places) and "ROC curve" in Page(html).charts


@pytest.fixture(scope="module")
def uncertified():
    """Of members that guess, on rows that cannot certify."""
    rng = np.random.default_rng(0)
    arrays = {"probs": rng.dirichlet([1, 1], (3, 400)), "labels": rng.integers(2, size=400)}
    return analyze(arrays, "validation", costs=(1, 3))


def test_no_limit_on_an_error_rate_exceeds_100_percent(uncertified):
    assert uncertified.losses["zero_one"]["bound"] > 1
    rows = every_table(uncertified.results)["decomposition"].rows
    assert [row[-1] for row in rows if "error rate" in row[0]] == ["100.00%"]


def test_a_threshold_states_its_costs_and_no_certificate_that_it_lacks(uncertified):
    found, table = uncertified.results.threshold, every_table(uncertified.results)["threshold"]
    assert "at least" not in table.columns and "certificate" not in table.note
    alarms = found.specificity.examples * (1 - found.specificity.observed)
    misses = found.recall.examples * (1 - found.recall.observed)
    cost = (alarms + 3 * misses) / (found.specificity.examples + found.recall.examples)
    for text in (table.note, uncertified.verdict["threshold"]):
        assert "1 for a false alarm and 3 for a miss" in text and f"costs {cost:.4f}" in text


@pytest.mark.parametrize(("size", "examples"), [(1, 1), (20, 60)])
def test_reports_on_one_vote_and_on_many_members(tmp_path, size, examples):
    probs, labels = classifiers(size, examples)
    result = analyze({"votes": probs.argmax(axis=2), "labels": labels})
    page = Page(result.write_report(tmp_path / "report.html").read_text(encoding="utf-8"))
    assert ("Pairwise diversity" in page.charts) == (size > 1)
