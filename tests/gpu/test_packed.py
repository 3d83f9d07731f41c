"""Runs that train in one stack on a CUDA device."""

import pytest

from tests.packing import TABLE, assert_same, stack_of, train_alone, train_packed

ON_GPU = {"cluster.device": "cuda", "train.epochs": 1, "train.batch_size": 32}


def point(size, diversity, lr, dropout, model="mlp"):
    ensemble = {"model": model, "size": size, "model_args": {"dropout": dropout}}
    return ON_GPU | {"ensemble": ensemble, "objective.diversity": diversity, "train.lr": lr}


@pytest.mark.parametrize("model", ["mlp", "tabular"])
def test_packed_runs_equal_those_trained_alone(tmp_path, model):
    values = [(2, 0.5, 0.01, 0.0), (3, 1.0, 0.02, 0.3), (2, 0.0, 0.01, 0.1)]
    points = [point(*each, model) for each in values]
    packed = train_packed(points, TABLE, tmp_path / "packed")
    assert packed[0].record()["workers"][0]["device"].startswith("cuda")
    assert_same(packed, train_alone(points, TABLE, tmp_path / "alone"), atol=1e-3)


def test_more_runs_cost_no_more_operations_or_waits(gpu):
    if gpu is None:
        pytest.skip("only the pretend device counts operations")

    def cost(runs):
        stack = stack_of([point(2, 1 / k, 0.01, 0.5 / k) for k in range(1, runs + 1)], TABLE)
        stack.train(0, 1)
        operations, waits = gpu.operations, gpu.waits
        stack.train(1, 3)
        return gpu.operations - operations, gpu.waits - waits

    assert cost(6) == cost(2)
