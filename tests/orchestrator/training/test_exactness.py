"""Training gives the same ensemble however its members are laid out."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from members.data.loading import load_data
from orchestrator.config.files import load_config
from orchestrator.training.exchange import ServerExchange
from orchestrator.training.spec import make_spec
from orchestrator.training.worker import Worker

NOISY = {"hidden": [16], "dropout": 0.3, "batch_norm": True}
ONE_PLAIN_STEP = {
    "ensemble": {"size": 3, "model_args": {"hidden": [8]}},
    "objective": {"diversity": 0.7, "l2": 0.01},
    "train": {"epochs": 1, "batch_size": 500, "optimizer": "sgd", "momentum": 0, "lr": 1},
}
TERMS = [("digits", "variance"), ("digits", "tight"), ("digits", "gap"), ("diabetes", "tight")]


def whole_objective(modules, inputs, targets, settings, example_weights):
    """The objective as the paper writes it, with nothing shared with the product's code."""
    outputs = torch.stack([module(inputs) for module in modules])
    if targets.is_floating_point():
        losses = (outputs - targets).square().mean(2)
        spread = outputs.var(0, correction=0).mean(1)
    else:
        smoothing = settings.label_smoothing
        losses = torch.stack(
            [
                F.cross_entropy(o, targets, reduction="none", label_smoothing=smoothing)
                for o in outputs
            ]
        )
        p = outputs.softmax(2)[:, torch.arange(len(targets)), targets]
        top = p.max(0).values.detach()
        t = p.mean(0).detach() / top
        spread = {
            "variance": p.var(0, correction=0) / (2 * top**2),
            "tight": p.var(0, correction=0) / top**2 * (t.log() / (1 - t) ** 2 + 1 / (t * (1 - t))),
            "gap": p.mean(0).log() - p.log().mean(0),
        }[settings.measure]
    each = losses.sum(0) - len(modules) * settings.diversity * spread
    norms = sum(p.square().sum() for module in modules for p in module.parameters())
    return (each * example_weights).sum() / example_weights.sum() + settings.l2 / 2 * norms


def starting_point(folder):
    """The run's spec, and its members, inputs and targets in float64 before any step."""
    config = load_config(folder.path / "config.yaml")
    data = load_data(config.data)
    spec, _ = make_spec(config, data)
    train = data.splits["train"]
    inputs, targets = train.inputs(np.arange(len(train))), train.targets
    if data.info.task == "regression":
        targets = (targets - data.info.target_mean) / data.info.target_scale
    modules = [spec.builder.build(s.config, s.init_seed, inputs).double() for s in spec.members]
    return config, spec, modules, inputs.double(), torch.from_numpy(targets)


def trained_weights(folder, index):
    return safetensors.torch.load_file(folder.path / "model" / f"member-{index}.safetensors")


def assert_stepped_by_autograd(folder, weights_after=trained_weights):
    """One SGD step at rate 1 moves each weight by minus its gradient."""
    config, spec, modules, inputs, targets = starting_point(folder)
    weights = np.ones(len(targets)) if spec.class_weights is None else spec.class_weights[targets]
    objective = whole_objective(modules, inputs, targets, config.objective, torch.tensor(weights))
    objective.backward()
    for index, module in enumerate(modules):
        after = weights_after(folder, index)
        for name, before in module.named_parameters():
            torch.testing.assert_close(before - after[name], before.grad, atol=2e-7, rtol=1e-5)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("source", "measure"), TERMS)
@pytest.mark.slow
def test_gradients_equal_autograd_of_the_whole_objective(fit, source, measure, fuse):
    given = {"data.source": source, "objective.measure": measure, "ensemble.fuse": fuse}
    assert_stepped_by_autograd(fit(ONE_PLAIN_STEP | given))


@pytest.fixture(scope="module")
def two_actors(ray_cluster):
    """Serve every measure in turn, since each start of Ray Train takes 20 seconds."""
    import ray

    @ray.remote(num_cpus=0)
    class Holder:
        def step(self, spec, rank, server):
            with server.connect(rank, timeout=120) as connection:
                worker = Worker(spec, rank, 2, torch.device("cpu"), ServerExchange(connection))
                worker.train(0, 1)
            return {s.index: worker.export(k)[0] for k, s in enumerate(spec.members[rank::2])}

    actors = [Holder.remote() for _ in range(2)]
    yield actors
    for actor in actors:
        ray.kill(actor)


@pytest.mark.parametrize(("source", "measure"), TERMS)
def test_gradients_through_the_parameter_server_equal_autograd(
    fit, ray_cluster, two_actors, source, measure
):
    import ray

    from orchestrator.cluster.parameter_server import ParameterServer

    folder = fit(ONE_PLAIN_STEP | {"data.source": source, "objective.measure": measure})
    spec = starting_point(folder)[1]
    actor = ray.remote(ParameterServer).remote(spec.objective.term, len(spec.members), 2)
    server, _ = ray.get(actor.listen.remote("127.0.0.1"))
    actor.serve.remote()
    first, second = ray.get([a.step.remote(spec, r, server) for r, a in enumerate(two_actors)])
    assert (list(first), list(second)) == ([0, 2], [1])
    assert_stepped_by_autograd(folder, lambda _, k: safetensors.torch.load((first | second)[k]))


@pytest.mark.parametrize(
    "extra",
    [
        {"objective.class_weights": {3: 5.0}},
        {"objective.class_weights": "balanced", "objective.label_smoothing": 0.2},
        {"objective.diversity": -0.5},
        {"data.source": "diabetes", "ensemble.size": 1},
    ],
)
def test_options_of_the_objective_keep_gradients_exact(fit, extra):
    assert_stepped_by_autograd(fit(ONE_PLAIN_STEP | extra))


@pytest.mark.parametrize(
    "layout",
    [{"workers": 1}, {"workers": 2}, {"workers": 2, "exchange": "collective"}],
    ids=["one", "server", "collective"],
)
def test_every_layout_gives_the_same_predictions(fit, outputs, ray_cluster, layout):
    given = {"ensemble": {"size": 3, "model_args": NOISY}, "objective.diversity": 1}
    here, there = fit(given), fit(given | {"cluster": layout})
    record = there.record()
    dealt = [[0, 1, 2]] if layout["workers"] == 1 else [[0, 2], [1]]
    assert [worker["members"] for worker in record["workers"]] == dealt
    processes = {place["pid"] for place in (*record["workers"], record["server"]) if place}
    assert len(processes) == layout["workers"] + (layout == {"workers": 2})
    np.testing.assert_allclose(outputs(there), outputs(here), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, nesterov=True)),
        ("adam", lambda p: torch.optim.Adam(p, 0.01)),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1)),
    ],
)
@pytest.mark.slow
def test_no_diversity_is_each_member_trained_alone(fit, name, make):
    folder = fit(
        {
            "ensemble": {"size": 3, "model_args": {"hidden": [8], "activation": "tanh"}},
            "objective": {"diversity": 0, "l2": 0.01},
            "train": {"optimizer": name, "lr": 0.01, "weight_decay": 0.1 * (name == "adamw")},
        }
    )
    _, spec, modules, inputs, targets = starting_point(folder)
    steps = spec.sampler.total_steps
    for index, module in enumerate(modules):
        optimizer = make(module.parameters())
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for step in range(steps):
            batch = spec.sampler.rows(step)
            penalty = 0.01 / 2 * sum(p.square().sum() for p in module.parameters())
            optimizer.zero_grad()
            (F.cross_entropy(module(inputs[batch]), targets[batch]) + penalty).backward()
            optimizer.step()
            decay.step()
        after = trained_weights(folder, index)
        for key, expected in module.state_dict().items():
            torch.testing.assert_close(after[key].double(), expected, atol=1e-5, rtol=0)


def test_without_diversity_a_member_ignores_the_others(fit, outputs):
    given = {"ensemble.model_args": NOISY, "ensemble.fuse": False, "objective.diversity": 0}
    alone, among = (outputs(fit(given | {"ensemble.size": size})) for size in (1, 3))
    np.testing.assert_array_equal(alone[0], among[0])
    joint = outputs(fit(given | {"ensemble.size": 3, "objective.diversity": 1}))
    assert np.abs(joint[0] - among[0]).max() > 1e-2


def test_the_same_seed_repeats_a_run_and_another_changes_it(fit, outputs):
    first, again, other = (
        outputs(fit({"seed": seed, "ensemble.model_args": NOISY})) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 0.1
