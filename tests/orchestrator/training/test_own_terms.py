"""The user's own loss and diversity measure."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ensemblage
from tests.orchestrator.training.test_objectives import (
    CLASSES,
    ONE_STEP,
    X,
    assert_one_step_follows,
)

TERMS = """\
import torch


def variance(scores):
    q = (scores - scores.amax(0).detach()).exp()
    return q.var(0, correction=0) / 2


def squared(scores):
    return scores.var(0, correction=0)


def entropy(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs, targets, reduction="none")
"""


@pytest.fixture
def terms(tmp_path):
    (tmp_path / "terms.py").write_text(TERMS)
    return tmp_path / "terms.py"


@pytest.mark.parametrize("model", ["mlp", "tabular"])
def test_the_papers_term_as_an_own_function_gives_the_built_in_result(fit, outputs, terms, model):
    given = {"ensemble.model": model, "objective": {"measure": "variance", "diversity": 1}}
    own = {"objective.measure": f"{terms}:variance"}
    found, expected = outputs(fit(given | own)), outputs(fit(given))
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)
    assert np.abs(found - outputs(fit(given | {"objective.diversity": 0}))).max() > 1e-3


def test_the_same_holds_with_an_own_loss_on_two_workers(fit, outputs, terms, ray_cluster):
    given = {"ensemble.size": 3, "objective": {"measure": "variance", "diversity": 1}}
    own = {"objective.measure": f"{terms}:variance", "objective.loss": f"{terms}:entropy"}
    there = fit(given | own | {"cluster.workers": 2})
    np.testing.assert_allclose(outputs(there), outputs(fit(given)), atol=1e-5, rtol=0)


def test_the_same_holds_for_several_targets(fit, outputs, terms):
    own = fit({"objective.measure": f"{terms}:squared"}, (X, X[:, :2]))
    np.testing.assert_allclose(outputs(own), outputs(fit({}, (X, X[:, :2]))), atol=1e-5, rtol=0)


def huber(outputs, targets):
    return F.huber_loss(outputs, targets, reduction="none")


def off_target(outputs, targets):
    return (outputs - outputs.mean(0)).abs().sum(2).mean(0) * targets[:, 0].cos()


def test_gradients_equal_autograd_of_the_whole_objective(fit):
    def objective(raw, targets):
        losses = sum(huber(own, targets.double()).mean() for own in raw)
        return losses - 3 * 0.7 * off_target(raw, targets).mean()

    given, data = (
        ONE_STEP | {"objective.loss": huber, "objective.measure": off_target},
        (X, X[:, :2]),
    )
    assert_one_step_follows(objective, fit(given, data), data)


def test_the_model_needs_neither_function_and_the_analysis_has_the_papers_terms(fit, terms):
    own = {"objective.measure": f"{terms}:variance", "objective.loss": f"{terms}:entropy"}
    run = fit(own, CLASSES)
    terms.unlink()
    assert len(ensemblage.predict(run.path, X, trust_code=False)) == len(X)
    assert ensemblage.analyze(run.path).losses["cross_entropy"]["diversity"] > 0


def reduced(outputs, targets):
    return F.cross_entropy(outputs, targets)


def by_member(scores):
    return scores.var(1)


def detached(scores):
    return torch.from_numpy(scores.detach().numpy().var(0))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"loss": reduced}, r"returned shape \[\] .*reduction='none'"),
        ({"loss": by_member}, "must take outputs and targets"),
        ({"loss": reduced, "label_smoothing": 0.1}, "smooth the labels in that function"),
        ({"loss": "focal"}, "'gaussian' or file.py:function"),
        ({"measure": by_member}, r"returned shape \[4\] for 7 examples"),
        ({"measure": detached}, "without a gradient"),
        ({"measure": lambda x: x}, "must take `scores` or `outputs`"),
    ],
)
def test_a_function_that_cannot_serve_is_refused_before_training(fit, tmp_path, given, cause):
    with pytest.raises(ValueError, match=cause):
        fit({"objective": given})
    assert not list(tmp_path.glob("run-*/run.json"))
