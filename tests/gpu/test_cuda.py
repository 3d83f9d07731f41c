"""Training and predicting on a CUDA device, in this process."""

import numpy as np
import pytest
import torch
from torch import nn

import ensemblage
from members.data.arrays import ArraySplit
from orchestrator.config.files import load_config
from orchestrator.errors import DeviceFaultError, RunError
from orchestrator.training.defaults import load_for
from orchestrator.training.exchange import LocalExchange
from orchestrator.training.spec import make_spec
from orchestrator.training.worker import Worker
from tests.orchestrator.cluster.project import Project

CUDA, ON_GPU = torch.device("cuda", 0), {"cluster.device": "cuda"}
SHORT = {"ensemble.size": 2, "train": {"optimizer": "sgd", "lr": 0.05, "epochs": 1}}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 4)).astype(np.float32)
TABLE = X, X[:, :3].argmax(1)
IMAGES = RNG.integers(0, 256, (60, 16, 16, 3), dtype=np.uint8), np.arange(60) % 3


class Gated(nn.Module):
    def __init__(self, in_features, outputs, dropout=0.0):
        super().__init__()
        self.inner, self.head = nn.Linear(in_features, 16), nn.Linear(8, outputs)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return self.head(self.drop(nn.functional.glu(self.inner(x))))


def wide(outputs):
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, outputs))


def spread(outputs):
    return outputs.exp().var(0).sum(-1)


def focal(outputs, targets):
    true = outputs.gather(1, targets[:, None])[:, 0]
    return -((1 - true.exp()) ** 2) * true


CASES = {
    "fused": ({"train.clip": 1.0, "objective.class_weights": "balanced"}, TABLE),
    "plain": ({"ensemble.fuse": False, "train.clip": 1.0, "train.patience": 1}, TABLE),
    "vmap": ({"ensemble.model": Gated}, TABLE),
    "tabular": ({"ensemble.model": "tabular", "ensemble.folds": 2}, TABLE),
    "gaussian": ({"objective.loss": "gaussian"}, (X, X[:, 0] + X[:, 1])),
    "unlabelled": ({"data.unlabelled": "shuffled"}, TABLE),
    "own terms": ({"objective": {"loss": focal, "measure": spread}}, TABLE),
    "images": ({"data.augment": ["crop", "flip"], "ensemble.folds": 2}, IMAGES),
    "undecoded": ({"data": {"memory_gb": 0, "augment": ["flip"]}, "ensemble.model": wide}, IMAGES),
    "dataset": ({}, torch.utils.data.TensorDataset(*map(torch.from_numpy, TABLE))),
}


def worker_for(given, data, **options):
    base = {"data.source": "<memory>", "train.batch_size": 8, "ensemble.model": "mlp"}
    config = load_config(base | ON_GPU, given)
    spec, _ = make_spec(config, load_for(config, data))
    return Worker(spec, 0, 1, CUDA, LocalExchange(spec.objective.term), **options)


@pytest.mark.parametrize("case", CASES)
def test_gpu_agrees_with_the_cpu(fit, outputs, case):
    given, data = SHORT | CASES[case][0], CASES[case][1]
    on_gpu = fit(given | ON_GPU, data)

    assert on_gpu.record()["workers"][0]["device"].startswith("cuda")
    timing = on_gpu.record()["timing"]
    assert 0 < timing["data_share"] < 1 and 0 < timing["compute_share"] < 1
    np.testing.assert_allclose(outputs(on_gpu), outputs(fit(given, data)), atol=2e-3)


@pytest.mark.parametrize("case", CASES)
def test_no_step_waits_for_the_device(gpu, case):
    worker = worker_for({"ensemble.size": 2} | CASES[case][0], CASES[case][1])
    worker.train(0, 1)

    def waits(start, stop):
        if gpu is not None:
            before = gpu.waits
            worker.train(start, stop)
            return gpu.waits - before
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as seen:
                worker.train(start, stop)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(seen)

    assert waits(1, 4) <= waits(4, 5)


@pytest.mark.parametrize("model", ["mlp", Gated])
def test_dropout_costs_no_operation_per_member(gpu, model):
    if gpu is None:
        pytest.skip("only the pretend device counts operations")

    def operations(size, dropout):
        ensemble = {"model": model, "size": size, "model_args": {"dropout": dropout}}
        worker = worker_for({"ensemble": ensemble}, TABLE)
        worker.train(0, 1)
        before = gpu.operations
        worker.train(1, 2)
        return gpu.operations - before

    assert operations(16, 0.2) == operations(2, 0.2) <= operations(2, 0.0) + 6


def test_dropout_follows_the_member_and_not_its_neighbours(fit, outputs):
    given = SHORT | ON_GPU | {"objective.diversity": 0, "ensemble.init": "identical"}
    given |= {"ensemble.model_args": {"dropout": 0.5}}
    two, three = (outputs(fit(given | {"ensemble.size": n}, TABLE)) for n in (2, 3))

    np.testing.assert_allclose(two, three[:2], atol=1e-5)
    assert np.abs(two[0] - two[1]).max() > 1e-3


def backbone():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))


@pytest.mark.parametrize("finetune", ["head", "full", pytest.param("lora", marks=pytest.mark.slow)])
def test_members_on_a_backbone_agree_with_the_cpu(fit, outputs, finetune):
    if finetune == "lora":
        pytest.importorskip("peft")
    ensemble = {"backbone": backbone, "finetune": finetune, "model_args": {"dropout": 0}}
    given = SHORT | {"ensemble": ensemble, "data.augment": ["flip"]}
    on_gpu, on_cpu = fit(given | ON_GPU, IMAGES), fit(given, IMAGES)
    np.testing.assert_allclose(outputs(on_gpu), outputs(on_cpu), atol=1e-2)


def test_models_that_a_cpu_runs_one_by_one_are_fused(fit):
    given = SHORT | {"ensemble.model": wide}
    runs = fit(given, IMAGES), fit(given | ON_GPU, IMAGES)
    assert [load_config(run.path / "config.yaml").ensemble.fuse for run in runs] == [False, True]


class UnbatchedOnCuda(Gated):
    def forward(self, x):
        hidden = self.inner(x)
        if x.is_cuda:
            hidden[0, 0].item()  # Which vmap cannot do.
        return self.head(nn.functional.glu(hidden))


@pytest.mark.parametrize("fuse", ["auto", True])
def test_members_run_one_by_one_where_fusing_fails_on_the_device(fit, outputs, caplog, fuse):
    given = SHORT | ON_GPU | {"ensemble.model": UnbatchedOnCuda}
    tried, plain = (fit(given | {"ensemble.fuse": each}, TABLE) for each in (fuse, False))

    np.testing.assert_array_equal(outputs(tried), outputs(plain))
    assert "run one by one" in caplog.text


def test_mixed_precision_stays_close_to_float32(fit, outputs):
    mixed, plain = fit(ON_GPU | {"train.precision": "bfloat16"}), fit(ON_GPU)

    assert not np.array_equal(outputs(mixed), outputs(plain))
    np.testing.assert_allclose(np.exp(outputs(mixed)).sum(-1), 1, atol=1e-5)
    np.testing.assert_allclose(np.exp(outputs(mixed)), np.exp(outputs(plain)), atol=0.1)


def test_autotuning_and_tf32_last_for_the_run_only(fit):
    def switches():
        cudnn = torch.backends.cudnn
        return cudnn.benchmark, cudnn.deterministic, torch.backends.cuda.matmul.allow_tf32

    class Watching(nn.Linear):
        def forward(self, x):
            seen.add(switches())
            return super().forward(x)

    seen, before = set(), switches()
    fast = {"train.cudnn_benchmark": True, "train.precision": "tf32"}
    fit(SHORT | ON_GPU | fast | {"ensemble.model": Watching}, TABLE)

    assert (seen - {before}, switches()) == ({(True, False, True)}, before)


def test_data_stays_on_the_device_if_it_fits_the_workers_part():
    split = ArraySplit(np.ones((1024, 256), np.float32))
    whole, shared = split.to(CUDA), split.to(CUDA, fraction=1e-6)

    assert (whole._resident is None, shared._resident is None) == (False, True)
    assert whole.inputs(np.arange(2)).is_cuda and shared.inputs(np.arange(2)).is_cuda


def test_resumed_gpu_run_changes_no_bit(tmp_path):
    project, given = Project(tmp_path), ON_GPU | {"train.epochs": 2}
    project.train_here("whole", given)
    project.plan(8, "raise")
    with pytest.raises(ZeroDivisionError):
        project.train_here(overrides=given)

    project.train_here(overrides=given)

    np.testing.assert_array_equal(project.outputs(), project.outputs("whole"))


def test_a_factory_may_move_its_model_to_the_device(fit, outputs):
    def network(in_features, outputs, device):
        return nn.Linear(in_features, outputs).to(device)

    given = SHORT | ON_GPU | {"ensemble.model": network}
    moved, left = (fit(given | {"ensemble.model_args.device": d}, TABLE) for d in ("cuda", "cpu"))

    np.testing.assert_array_equal(outputs(moved), outputs(left))


class CudaOnly(nn.Linear):
    def forward(self, x):
        if not x.is_cuda:
            raise NotImplementedError("This kernel has no CPU version.")
        return super().forward(x)


def test_a_model_with_cuda_only_kernels_is_checked_trains_and_predicts(fit, outputs):
    given = SHORT | {"ensemble.model": CudaOnly}
    run = fit(given | ON_GPU, {"train": TABLE, "test": TABLE})

    loaded = ensemblage.load(run.path, models=[CudaOnly], device="cuda")
    np.testing.assert_allclose(loaded.outputs(X), outputs(run), atol=1e-5)
    with pytest.raises(ValueError, match=r"needs \[batch, 3\]"):
        fit(given | ON_GPU | {"ensemble.model_args.out_features": 5}, TABLE)
    with pytest.raises(NotImplementedError):
        fit(given, TABLE)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory.\nMore"), RunError, "^[^\n]*batch_size.*$"),
        (RuntimeError("CUDA error: uncorrectable ECC error"), DeviceFaultError, "ECC.*--resume"),
        (RuntimeError("CUDA error: device-side assert triggered"), RuntimeError, "^CUDA error"),
    ],
)
def test_errors_of_the_device_are_explained(fit, error, kind, message):
    class Failing(nn.Linear):
        def forward(self, x):
            if len(x) > 8:
                raise error
            return super().forward(x)

    with pytest.raises(kind, match=message):
        fit(SHORT | ON_GPU | {"ensemble.model": Failing}, TABLE)
