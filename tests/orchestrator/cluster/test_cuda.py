"""These need a CUDA device, and skip without one."""

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ON_GPU = {"cluster.device": "cuda"}


def test_gpu_agrees_with_the_cpu(fit, outputs):
    on_gpu = fit(ON_GPU | {"train.optimizer": "sgd"})

    assert on_gpu.record()["workers"][0]["device"].startswith("cuda")
    np.testing.assert_allclose(outputs(on_gpu), outputs(fit({"train.optimizer": "sgd"})), atol=1e-3)


def test_mixed_precision_stays_close_to_float32(fit, outputs):
    mixed, plain = fit(ON_GPU | {"train.precision": "bfloat16"}), fit(ON_GPU)

    assert not np.array_equal(outputs(mixed), outputs(plain))
    np.testing.assert_allclose(np.exp(outputs(mixed)).sum(-1), 1, atol=1e-5)
    np.testing.assert_allclose(np.exp(outputs(mixed)), np.exp(outputs(plain)), atol=0.1)


def test_data_that_fits_stays_on_the_device():
    from members.data.arrays import ArraySplit

    features, before = np.ones((1024, 256), np.float32), torch.cuda.memory_allocated()

    split = ArraySplit(features).to(torch.device("cuda", 0))

    assert torch.cuda.memory_allocated() - before >= features.nbytes
    assert split.inputs(np.arange(2)).is_cuda


def test_resumed_gpu_run_changes_no_bit(project):
    project.train_here("whole", ON_GPU)
    project.plan(13, "raise")
    with pytest.raises(ZeroDivisionError):
        project.train_here(overrides=ON_GPU)

    project.train_here(overrides=ON_GPU)

    np.testing.assert_array_equal(project.outputs(), project.outputs("whole"))


@pytest.mark.parametrize("exchange", ["parameter_server", "collective"])
def test_workers_on_gpus_agree_with_one_process(ray_cluster, fit, outputs, exchange):
    spread = fit(ON_GPU | {"cluster.workers": 2, "cluster.exchange": exchange})

    assert all(worker["device"].startswith("cuda") for worker in spread.record()["workers"])
    np.testing.assert_allclose(outputs(spread), outputs(fit(ON_GPU)), atol=1e-3)


def test_a_factory_may_move_its_model_to_the_device(fit, outputs):
    def network(in_features, outputs, device):
        return torch.nn.Linear(in_features, outputs).to(device)

    given = ON_GPU | {"ensemble.model": network}
    moved, left = (fit(given | {"ensemble.model_args.device": d}) for d in ("cuda", "cpu"))

    np.testing.assert_array_equal(outputs(moved), outputs(left))
