"""Training ends once its gains are too small, and a large table of classes gets wider members."""

import numpy as np
import pandas as pd
import pytest

from orchestrator.config.files import load_config
from orchestrator.config.resuming import check_continues, with_stored_choices
from orchestrator.training.defaults import load_for, resolve
from orchestrator.training.state import epochs_without_gain

GIVEN = {"data.source": "<memory>"}


@pytest.mark.parametrize(
    ("curve", "min_gain", "waited"),
    [
        ([1, 0.9, 0.9, 0.95], 0, 2),
        ([1, 0.9999, 0.9998], 0, 0),
        ([1, 0.9999, 0.9998], 0.001, 2),
        ([1, 0.9994, 0.9988], 0.001, 0),
        ([-1, -1.0001], 0.001, 1),
    ],
)
def test_small_gains_count_only_once_they_add_up(curve, min_gain, waited):
    assert epochs_without_gain(curve, min_gain) == waited


@pytest.fixture(scope="module")
def large():
    inputs = np.random.default_rng(0).normal(size=(100_000, 2))
    return load_for(load_config(GIVEN), (inputs, (inputs[:, 0] > 0).astype(int)))


def test_a_large_table_waits_briefly_and_is_wide_unless_its_length_is_given(large):
    chosen = resolve(load_config(GIVEN), large)
    assert (chosen.train.patience, chosen.train.min_gain) == (2, 0.001)
    assert chosen.ensemble.model_args == {"width": 160, "dropout": 0}
    tuned = {"ensemble.model": "tabular", "ensemble.model_args.dropout": 0.2}
    assert resolve(load_config(GIVEN | tuned), large).ensemble.model_args["dropout"] == 0.2
    own = resolve(load_config(GIVEN | {"train.epochs": 40}), large)
    assert own.train.patience == 10 and own.ensemble.model_args == {}


@pytest.mark.parametrize(("rows", "patience"), [(100_000, 1), (50_000, 4)])
def test_in_time_order_members_stay_narrow_and_one_long_epoch_decides(rows, patience):
    x = np.random.default_rng(0).normal(size=rows)
    frame = pd.DataFrame({"at": pd.date_range("2024", periods=rows, freq="min"), "x": x})
    config = load_config(GIVEN | {"data.target": "y", "data.time": "at"})
    chosen = resolve(config, load_for(config, frame.assign(y=x > 0)))
    assert chosen.train.patience == patience and chosen.ensemble.model_args == {}


@pytest.mark.parametrize("began_with", [{}, {"train.epochs": 16, "train.patience": 4}])
def test_a_resumed_run_keeps_its_width_and_way_of_stopping(large, began_with):
    stored = resolve(load_config(GIVEN | began_with), large)
    resumed = resolve(with_stored_choices(load_config(GIVEN), stored), large)
    check_continues(resumed, stored, same_data=True)
    assert resumed.ensemble.model_args == stored.ensemble.model_args
