import pytest
import torch
from torch import nn

from analysis.io.errors import InputError
from members.data.base import DataInfo
from members.models.building import build_model, find_factory
from members.models.builtin import BUILT_IN
from members.models.calling import run_module
from members.models.weights import pack, read_starting_weights, start_from
from members.task import make_task


def build(name, shape=(3, 32, 32), classes=10, **arguments):
    info = DataInfo("classification", list(shape), list(range(classes)))
    return build_model(name, find_factory(name), arguments, make_task(info))


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 21, 38)])
@pytest.mark.parametrize("name", [*BUILT_IN, "shufflenet_v2_x0_5"])
def test_every_model_gives_one_logit_per_class(name, shape):
    info = DataInfo("classification", list(shape), list(range(7)))
    assert run_module(
        build(name, shape, classes=7), torch.randn(2, *shape), make_task(info)
    ).shape == (2, 7)


@pytest.mark.parametrize(("name", "weights"), [("lenet5", 62_006), ("resnet20", 272_474)])
def test_architectures_have_their_known_size(name, weights):
    assert sum(p.numel() for p in build(name).parameters()) == weights


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("resnet19", {}, "Did you mean 'resnet1"),
        ("mlp", {"hiden": [3]}, "hidden"),
        ("mlp", {"hidden": [0]}, "positive whole numbers"),
        ("mlp", {"dropout": 1}, "dropout"),
        ("lenet5", {"shape": (11,)}, "needs images"),
        ("resnet18", {"weights": "DEFAULT"}, "ensemble.weights"),
    ],
)
def test_a_wrong_model_names_the_cause(name, arguments, cause):
    with pytest.raises(InputError, match=cause):
        build(name, **arguments)


def test_starting_weights_leave_a_head_of_another_size_fresh(tmp_path):
    trained, fresh = build("lenet5", classes=10), build("lenet5", classes=3)
    torch.save(trained.state_dict(), tmp_path / "start.pt")
    start_from(fresh, read_starting_weights(tmp_path / "start.pt"), "start.pt")
    assert torch.equal(fresh[0].weight, trained[0].weight)
    assert fresh[-1].out_features == 3


def test_starting_weights_of_another_architecture_are_refused():
    with pytest.raises(InputError, match="does not fit"):
        start_from(build("lenet5"), pack(build("lenet5_wide").state_dict()), "start")


def test_a_pickled_model_is_not_opened(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    with pytest.raises(InputError, match="pickled model"):
        read_starting_weights(tmp_path / "whole.pt")
