import re

import pytest
from typer.testing import CliRunner

from orchestrator.cli.app import app
from orchestrator.config.files import load_config
from orchestrator.errors import ConfigError
from orchestrator.sweep.api import plan
from orchestrator.sweep.placement import Placement, TrialResources

DIVERSITY = "objective.diversity"


def test_the_wine_sweep_has_36_trials():
    _, space = plan(load_config("sweep_wine"))
    assert (len(space.points), space.seeds) == (18, [0, 1])


def test_independent_training_runs_once_whatever_the_measure(space_of):
    space = space_of({"objective": {"diversity": [0, 0.0, 1], "measure": ["tight", "gap"]}})
    found = [(point[DIVERSITY], point.get("objective.measure")) for point in space.points]
    assert found == [(0, None), (1, "tight"), (1, "gap")]


def test_any_key_reaches_the_trials_config(space_of):
    space = space_of(
        {
            "ensemble.members.0.count": [3],
            "ensemble.members.0.model_args.hidden": [[5, 6]],
            "train.clip": [None],
        },
        {"ensemble.members": [{"model": "mlp"}], "train.clip": 1, "seed": 7},
        seeds=2,
    )
    config = space.config_at(space.points[0], space.seeds[1])
    assert (config.ensemble.size, config.train.clip, config.seed) == (3, None, 8)
    assert config.ensemble.members[0].model_args == {"hidden": [5, 6]}
    assert config.data.split_seed == 0


def test_random_points_follow_their_ranges_and_their_seed(space_of):
    ranges = {
        DIVERSITY: {"low": 0, "high": 1},
        "ensemble.size": {"low": 2, "high": 4},
        "objective.l2": {"low": 1e-6, "high": 1e-2, "log": True},
    }
    points = space_of(ranges, samples=100).points
    assert len({point[DIVERSITY] for point in points}) > 90
    assert {point["ensemble.size"] for point in points} == {2, 3, 4}
    assert 35 < sum(1e-6 <= point["objective.l2"] < 1e-4 for point in points) < 65
    assert space_of(ranges, samples=5).points == points[:5]
    assert space_of(ranges, {"seed": 1}, samples=5).points != points[:5]


def test_random_search_of_few_values_repeats_none(space_of):
    assert len(space_of({"ensemble.size": [2, 3]}, samples=10).points) == 2


@pytest.mark.parametrize(
    ("space", "sweep", "cause"),
    [
        ({"ensemble.sise": [2]}, {}, "Did you mean 'ensemble.size'"),
        ({DIVERSITY: [0, 2]}, {}, "at objective.diversity=2"),
        ({DIVERSITY: {"low": 0, "high": 1.01}}, {}, "objective.diversity=1.01"),
        ({"ensemble.size": "2,4"}, {}, "Write a list"),
        ({"ensemble.size": []}, {}, "Write a list"),
        ({"ensemble.size": [4, 1], "cluster.workers": [2]}, {}, "every worker needs a member"),
        ({"seed": [0, 1]}, {}, "sweep.seeds"),
        ({"data.split_seed": [0, 1]}, {}, "share one split"),
        ({"objective": [{"l2": 0}]}, {}, "one by one"),
        ({"train.lr": {"low": 1, "high": 0.1}}, {}, "low below high"),
        ({"objective.l2": {"low": 0, "high": 1, "log": True}}, {}, "low above 0"),
        ({"train.lr": {"min": 0.1, "max": 1}}, {}, "{low: 1e-5"),
        ({"train.lr": {"low": 0.1, "high": 1}}, {"search": "grid"}, "needs lists"),
        ({"ensemble.size": [2]}, {"grace": 2}, "sweep.asha"),
        (
            {key: list(range(1, 200)) for key in ("train.epochs", "ensemble.size")},
            {},
            "39,601 points",
        ),
    ],
)
def test_a_wrong_space_is_refused_with_its_cause(space_of, space, sweep, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        space_of(space, **sweep)


def test_resources_follow_each_trial(space_of):
    space = space_of({"cluster.workers": [0, 1, 3]}, {"cluster.gpus_per_worker": 0.5})
    placement = Placement(space, [{"CPU": 8, "GPU": 2}] * 2, alone=False)
    kinds = [placement.resources(point) for point in space.points]
    assert kinds == [
        TrialResources(1, 2, 0.5),  # Half a GPU comes with half of its four cores.
        TrialResources(1, 2, 0.5),
        TrialResources(3, 2, 0.5),
    ]
    assert [placement.slots(resources) for resources in kinds] == [8, 8, 2]


@pytest.mark.parametrize(("concurrency", "cpus", "slots"), [(None, 4, 4), (2, 8, 2)])
def test_few_trials_share_out_the_machine(space_of, concurrency, cpus, slots):
    space = space_of({"ensemble.size": [2, 3, 4, 5]}, concurrency=concurrency)
    placement = Placement(space, [{"CPU": 16}], alone=True)
    resources = placement.resources(space.points[0])
    assert (resources.cpus, placement.slots(resources)) == (cpus, slots)


def test_a_worker_must_fit_one_node_unless_the_cluster_may_grow(space_of):
    space, nodes = {"cluster.cpus_per_worker": {"low": 1, "high": 6}}, [{"CPU": 4}] * 2
    with pytest.raises(ConfigError, match="needs 6 CPU, and can never run"):
        Placement(space_of(space, search="optuna"), nodes, alone=False)
    growing = Placement(space_of(space, {"cluster.wait": 60}), nodes, alone=False)
    assert growing.slots(TrialResources(1, 6, 0)) == 1


def test_an_impossible_trial_is_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["sweep", "sweep", "sweep.space={cluster.workers: [0, 1000]}", "ensemble.size=1000"]
    answer = CliRunner().invoke(app, [*words, "--out", "out"])
    assert answer.exit_code == 2
    assert re.fullmatch(r"Error: The trial at workers=1000 .* can never run: .*\n", answer.stderr)
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_be_built_is_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = CliRunner().invoke(
        app, ["sweep", "sweep", "sweep.space.ensemble.model=[mlp, mpl]", "--out", "out"]
    )
    assert answer.exit_code == 2
    assert "Unknown model 'mpl'" in answer.stderr
    assert not list(tmp_path.iterdir())


def test_a_dry_run_lists_the_trials_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = CliRunner().invoke(app, ["sweep", "sweep", "cluster.cpus_per_worker=1", "--dry-run"])
    assert answer.exit_code == 0
    assert len(re.findall(r"p\d{3}-s\d +1 CPU", answer.stdout)) == 18
    assert not list(tmp_path.iterdir())


def test_losses_that_cannot_be_compared_are_refused(space_of):
    with pytest.raises(ConfigError, match="gaussian beside others"):
        space_of({"objective.loss": ["auto", "gaussian"]})
