"""Which trials share a stack. Nothing trains here."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from analysis.sweep.stored import Trial
from orchestrator.cli.app import app
from orchestrator.config.files import load_config
from orchestrator.errors import ConfigError
from orchestrator.sweep.api import plan, plan_packs
from orchestrator.sweep.packing import _divide
from orchestrator.sweep.placement import Placement

SIZE, DIVERSITY = "ensemble.size", "objective.diversity"
BASE = {"data.source": "diabetes", "ensemble.model": "mlp", "cluster.cpus_per_worker": 1}


def packs(space, others=None, cores=1, **sweep):
    config, points = plan(load_config(BASE | {"sweep": {"space": space, **sweep}}, others))
    return plan_packs(config, points, Placement(points, [{"CPU": cores}], alone=True))


def lengths(*arguments, **options):
    return [len(pack) for pack in packs(*arguments, **options)]


def test_what_a_stack_holds_per_member_may_differ():
    space = {SIZE: [1, 2], "train.lr": [0.1, 0.2], "ensemble.model_args.dropout": [0, 0.1]}
    assert lengths(space | {"objective.measure": ["gap", "tight"]}) == [16]


@pytest.mark.parametrize(
    "other",
    [
        {"train.epochs": [2, 3]},
        {"train.batch_size": [8, 16]},
        {"train.schedule": ["cosine", "constant"]},
        {"ensemble.model_args.hidden": [[4], [8]]},
        {"data.scaling": ["standard", "none"]},
    ],
    ids=str,
)
def test_anything_else_separates_packs(other):
    (key,) = other
    for pack in packs(other | {DIVERSITY: [0, 1]}):
        assert [trial.settings[key] for trial in pack] == [pack[0].settings[key]] * 2


@pytest.mark.parametrize("other", [{"ensemble.fuse": False}, {"train.compile": True}], ids=str)
def test_trials_that_cannot_pack_stay_alone(other):
    assert lengths({DIVERSITY: [0, 1]}, other) == [1, 1]


def test_packs_keep_to_a_seed_and_leave_no_core_idle():
    space = {DIVERSITY: [0, 0.2, 0.4, 0.6]}
    found = packs(space, cores=2, seeds=3)
    assert [len(pack) for pack in found] == [4, 4, 2, 2]
    assert all(len({trial.seed for trial in pack}) == 1 for pack in found)
    assert lengths(space, cores=8) == [1] * 4


def test_auto_packs_fewer_of_larger_members_and_a_number_overrules_it():
    space, wide = {DIVERSITY: [0, 0.2, 0.4, 0.6]}, {"ensemble.model_args.hidden": [512, 512]}
    assert lengths(space, wide) == [1] * 4
    assert lengths(space, wide, pack=3) == [2, 2]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 9), st.integers(1, 60))
def test_division_keeps_the_order_and_both_limits(sizes, most_trials, most_members):
    trials = [Trial(point, 0, {SIZE: size}, None) for point, size in enumerate(sizes)]
    found = _divide(trials, most_trials, most_members)
    assert [trial for pack in found for trial in pack] == trials
    for pack in found:
        members = sum(trial.settings[SIZE] for trial in pack)
        assert len(pack) == 1 or (len(pack) <= most_trials and members <= most_members)


@pytest.mark.parametrize("value", [0, True, 1.5, "all"])
def test_a_wrong_pack_is_refused(value):
    with pytest.raises(ConfigError, match=r"sweep\.pack.*auto, or a whole number"):
        load_config(BASE, {"sweep.pack": value})


def test_a_dry_run_shows_the_packs():
    words = ["cluster.cpus_per_worker=1", "cluster.device=cpu", "sweep.concurrency=1"]
    shown = CliRunner().invoke(app, ["sweep", "sweep", *words, "--dry-run"]).stdout
    assert re.findall(r"p\d{3}-s\d +1 CPU +(\d)", shown) == ["1", "2", "3"] * 6
