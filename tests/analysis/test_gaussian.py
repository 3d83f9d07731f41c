"""Members that predict a mean and a standard deviation."""

import numpy as np
import pytest
from scipy.stats import norm

from analysis import analyze
from analysis.io.errors import InputError
from analysis.storage import read_predictions
from tests.analysis.synthetic import gaussians, store


@pytest.mark.parametrize("targets", [1, 2])
@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_the_mixture_and_its_parts_in_any_unit(tmp_path, targets, unit):
    outputs, truth = (unit * each for each in gaussians(targets=targets))
    path = store(tmp_path / "t.parquet", outputs, truth, "gaussian", names=[*"ab"][:targets])
    np.testing.assert_array_equal(read_predictions(path).outputs(), outputs)
    result = analyze(path)
    means, stds = np.split(outputs, 2, axis=2)
    densities = norm.pdf(truth, means, stds).prod(axis=2)
    parts, metrics = result.losses["nll"], result.metrics
    assert (result.task, result.loss) == ("regression", "nll")
    assert parts["ensemble"] == pytest.approx(-np.log(densities.mean(axis=0)).mean())
    assert parts["members"] == pytest.approx(-np.log(densities).mean(axis=1))
    assert (parts["bound"] < 0) == (unit < 1)
    assert parts["ensemble"] <= parts["bound_tight"] <= parts["bound"] < parts["member_mean"]
    assert metrics["ensemble"]["nll"] == pytest.approx(parts["ensemble"])
    assert metrics["ensemble"]["rmse"] ** 2 == pytest.approx(np.mean((means.mean(0) - truth) ** 2))
    assert metrics["uncertainty"]["aleatoric"] == pytest.approx(np.mean(stds**2))
    assert metrics["uncertainty"]["epistemic"] == pytest.approx(means.var(axis=0).mean())
    assert result.size_curve["mean"][-1] == pytest.approx(parts["ensemble"])
    assert result.predictor().combine(outputs).prediction == pytest.approx(means.mean(axis=0))
    assert not result.warnings


def test_decisions_do_not_depend_on_the_unit():
    outputs, truth = gaussians(size=6, examples=2000)
    small, large = (
        analyze({"gaussian": unit * outputs, "labels": unit * truth}, tolerance=0.03)
        for unit in (1e-3, 1e3)
    )
    assert small.decisions["subset"] == large.decisions["subset"]
    assert len(small.decisions["subset"]["members"]) < 6
    assert small.decisions["weights"] == pytest.approx(large.decisions["weights"], abs=1e-5)
    assert small.size_curve["forecast"]["slope"] == pytest.approx(
        large.size_curve["forecast"]["slope"]
    )


def test_only_the_squared_loss_of_the_means_is_certified(tmp_path):
    outputs, truth = gaussians()
    result = analyze(outputs, labels=truth, kind="gaussian", target_range=(-50, 50))
    means = analyze(outputs[:, :, :1], labels=truth, target_range=(-50, 50))
    assert result.lead_certificate == means.lead_certificate
    assert {each["loss"] for each in result.certificate_details} == {"squared"}
    assert "NLL" in result.write_report(tmp_path / "r.html").read_text()


def test_wrong_standard_deviations_are_named():
    outputs, truth = gaussians()
    with pytest.raises(InputError, match="means and then"):
        analyze(outputs[:, :, :1], labels=truth, kind="gaussian")
    outputs[1, 7, 1] = 0
    with pytest.raises(InputError, match=r"'member 1' for example 7 .* standard deviation"):
        analyze(outputs, labels=truth, kind="gaussian")
