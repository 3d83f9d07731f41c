"""Whole runs on tables with dates."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

import ensemblage


def test_an_hourly_series_is_learned_from_its_time_column(tmp_path):
    moments = pd.date_range("2024-01-01", periods=1000, freq="h")
    load = 10 * np.sin(moments.hour / 24 * 2 * np.pi) + 5 * (moments.day_of_week > 4)
    frame = pd.DataFrame({"when": moments, "x": np.sin(np.arange(1000) ** 2), "load": load})
    config = {"data.target": "load", "data.time": "when", "ensemble.size": 2, "train.epochs": 15}
    config |= {"tracking.uri": "none", "cluster.workers": 0, "train.baselines": False}
    run = ensemblage.train(config, data=frame, out=tmp_path, quiet=True)

    stored = json.loads((tmp_path / "analysis.json").read_text())
    assert stored["metrics"]["ensemble"]["rmse"] < 0.2 * np.std(load)
    assert stored["periods"]["test"] == ["2024-02-05 10:00:00", "2024-02-11 15:00:00"]
    assert "2024-02-05 10:00:00" in (tmp_path / "report.html").read_text()
    with pytest.warns(UserWarning, match=r"lacks the column 'when' \(data.time\)"):
        assert len(ensemblage.predict(run, frame[["x"]])) == 1000


def test_the_year_9999_reaches_the_report(tmp_path):
    is_open = np.arange(100) % 2
    ends = [datetime.date(9999 if each else 2021, 12, 31) for each in is_open]
    config = {"data.target": "y", "ensemble.size": 2, "train.epochs": 3, "train.baselines": False}
    config |= {"tracking.uri": "none", "cluster.workers": 0}
    frame = pd.DataFrame({"ends": ends, "x": np.sin(np.arange(100)), "y": 20 * is_open + 0.5})
    ensemblage.train(config, data=frame, out=tmp_path, quiet=True)
    assert "Effect of" in (tmp_path / "report.html").read_text()
