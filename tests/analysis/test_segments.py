"""Figures by segment, the search for worse ones, and coverage within groups."""

import numpy as np
import pytest
from scipy.special import expit, log_expit
from scipy.stats import binom

from analysis import analyze
from analysis.grouping import Grouping
from analysis.io.columns import Column, Columns, columns_file, write_columns
from analysis.outcomes import default_outcome
from analysis.scores import scan
from analysis.segments.figures import ByExample, Estimate
from analysis.segments.search import FALSE_ALARM, search
from analysis.sources.arrays import from_arrays
from orchestrator.cli.summary import print_analysis
from tests.analysis.synthetic import store

HOTELS = ["city", "<b>resort</b>", "inn"]
COLUMNS = [Column("hotel", "category", HOTELS), Column("price"), Column("day", "date")]


def draw(rows, seed, shift=0.0):
    """Log-probabilities that are right, but for `shift` in the second hotel; labels; columns."""
    rng = np.random.default_rng(seed)
    hotel = rng.choice(3, rows, p=[0.7, 0.298, 0.002])
    values = np.stack([hotel, rng.lognormal(4, 1, rows), rng.uniform(19000, 19300, rows)], axis=1)
    signal = rng.normal(-1.5, 1.5, rows)
    labels = (rng.random(rows) < expit(signal + shift * (hotel == 1))).astype(int)
    logits = signal + 0.2 * rng.normal(size=(2, rows))
    return log_expit(np.stack([-logits, logits], axis=2)), labels, values


def run_of(folder, outputs, labels, values, kind="log_probs"):
    store(folder / "predictions" / "test.parquet", outputs, labels, kind)
    write_columns(columns_file(folder, "test"), COLUMNS, [values])
    return folder


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return analyze(run_of(tmp_path_factory.mktemp("run"), *draw(3000, 0, 1.0)), by=["hotel", "day"])


def test_figures_are_those_of_each_segments_rows(planted):
    outputs, labels, values = draw(3000, 0, 1.0)
    own = values[:, 0] == 1
    probs, found = np.exp(outputs).mean(axis=0)[own], planted.segments["hotel"][1]

    assert (found["segment"], found["examples"]) == (HOTELS[1], own.sum())
    assert found["prediction"]["mean"] == pytest.approx(probs[:, 1].mean())
    assert found["truth"]["mean"] == pytest.approx(labels[own].mean())
    losses = -np.log(probs[np.arange(own.sum()), labels[own]])
    assert found["loss"]["mean"] == pytest.approx(losses.mean())
    for key, whole in (("loss", "ensemble"), ("diversity", "diversity")):
        total = sum(each["examples"] * each[key]["mean"] for each in planted.segments["day"])
        assert total / 3000 == pytest.approx(planted.losses["cross_entropy"][whole])


def test_a_planted_segment_is_named_and_stays_text(planted, tmp_path, capsys):
    (found,) = planted.worse_segments["found"]
    assert (found["segment"]["segment"], found["worse_in"]) == (HOTELS[1], "bias")
    assert "cover only" in planted.verdict["segments"]  # The rarer class.
    page = planted.write_report(tmp_path / "report.html").read_text()
    assert "&lt;b&gt;resort" in page and "<b>resort" not in page
    print_analysis(planted)
    assert "2022-03" in capsys.readouterr().out


def found_in(values, labels, table):
    predictions = from_arrays(values, labels, "values")
    scores = scan(predictions).scores
    examples = ByExample(predictions, scores, default_outcome(predictions, scores), None, 1)
    columns = Columns.of([Column(f"x{place}") for place in range(table.shape[1])], table)
    return search(columns, examples, np.arange(len(labels)), True).found


@pytest.mark.parametrize("noise", ["normal", "lognormal"])
def test_clean_data_raises_false_alarms_no_more_often_than_stated(noise):
    rng, trials = np.random.default_rng(0), 150
    alarms = sum(
        bool(found_in(np.zeros((1, 400)), getattr(rng, noise)(size=400), rng.random((400, 10))))
        for _ in range(trials)
    )
    assert alarms <= binom.ppf(0.99, trials, FALSE_ALARM)


def test_a_noisier_range_is_found_and_a_trifling_one_is_not():
    rng = np.random.default_rng(0)
    table, noise = rng.random((200_000, 3)), rng.normal(size=200_000)
    large, small = (noise * np.where(table[:, 1] > 0.8, factor, 1) for factor in (2, 1.03))

    (found,) = found_in(np.zeros((1, 1000)), large[:1000], table[:1000])
    assert (found.segment.column, found.worse_in) == ("x1", "loss")
    assert found.segment.segment.startswith("over 0.")
    assert not found_in(np.zeros((1, len(small))), small, table)
    few = table[:1000, :1] > 0.9
    assert not found_in(np.zeros((1, 1000)), noise[:1000] * np.where(few[:, 0], 0.1, 1), 1.0 * few)


@pytest.mark.parametrize(
    ("kind", "values", "labels"),
    [
        ("number", [3, 1, np.nan, 1], ["3", "1", "(missing)", "1"]),
        ("number", [*[0] * 90, *range(1, 20)], [*["up to 0"] * 90, *["over 0"] * 19]),
        ("number", [1e-8, 1 - 3e-8], ["0", "1"]),
        ("date", [18992.9, 18993, 19083], ["2021-12", "2022-01", "2022-04"]),
        ("date", [18000, 18993, 19200], ["2019 Q2", "2022 Q1", "2022 Q3"]),
        ("date", [-1, 0, 5000], ["1969", "1970", "1983"]),
        ("category", [1, -1, np.nan], ["b", "(rare or unseen)", "(missing)"]),
    ],
)
def test_each_value_lies_in_the_segment_that_names_it(kind, values, labels):
    values = np.array(values, float)
    grouping = Grouping.of(Column("c", kind, ["a", "b"]), values)
    assert [grouping.labels[each] for each in grouping.assign(values)] == labels


def test_a_share_gets_wilsons_interval():
    found = Estimate.of(np.arange(20) < 1)
    assert found.interval == pytest.approx([0.00888, 0.23613], abs=1e-5)


def test_an_unknown_column_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(ValueError, match="They have 'hotel', 'price'"):
        analyze(run_of(tmp_path, *draw(100, 0)), by="motel")


def test_sets_cover_each_class_only_when_asked_to(planted):
    outputs, labels, _ = draw(20_000, 1, 1.0)

    def by_class(**options):
        covered = planted.assess(outputs, coverage=0.9, **options)["set"][np.arange(20_000), labels]
        return [covered[labels == label].mean() for label in (0, 1)]

    assert by_class()[1] < 0.8
    assert by_class()[1] == pytest.approx(planted.class_coverage[1]["coverage"]["mean"], abs=0.04)
    assert by_class(per="class") == pytest.approx([0.9, 0.9], abs=0.03)


def test_intervals_cover_each_segment_and_a_small_one_is_unbounded(tmp_path):
    def regression(rows, seed):
        values = draw(rows, seed)[2]
        noise = np.random.default_rng(seed).normal(size=(3, rows, 1))
        return 0.01 * noise[:2], noise[2] * np.where(values[:, :1] == 1, 3, 1), values

    calibration = analyze(run_of(tmp_path, *regression(3000, 0), "values")).results.calibration
    outputs, truth, values = regression(20_000, 1)
    groups, hotel = calibration.per("hotel", 0.9), values[:, 0]
    found = calibration.assess(outputs, None, 0.9, False, None, groups.for_rows(hotel))
    covered = (found["lower"] <= truth) & (truth <= found["upper"])

    assert [covered[hotel == h].mean() for h in range(3)] == pytest.approx([0.9, 0.9, 1], abs=0.03)
    assert np.isinf(found["upper"][hotel == 2]).all()
    assert "needs: 'inn'" in groups.warning
    assert calibration.per("hotel", 0.91).level == 0.925
