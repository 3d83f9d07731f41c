import numpy as np
import pytest

from orchestrator.config.files import load_config, shipped_configs

FILES = sorted((shipped_configs() / "paper").rglob("*.yaml"))


def stand_in(source):
    """A few examples of the real data's shape, so that nothing is downloaded."""
    rng = np.random.default_rng(0)
    if source == "wine_quality":
        return rng.normal(size=(20, 11)), rng.normal(size=20)
    shape = (28, 28) if source == "fashion_mnist" else (32, 32, 3)
    return rng.integers(256, size=(20, *shape), dtype=np.uint8), np.arange(20) % 2


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
@pytest.mark.slow
def test_each_recipe_runs_for_a_few_steps(fit, file):
    config = load_config(file)
    short = {"train.epochs": 1, "train.batch_size": 6, "cluster.workers": 0, "data.validation": 0.2}
    given = config.model_dump(exclude={"sweep"}, exclude_unset=True) | short
    [epoch] = fit(given, stand_in(config.data.source)).history()
    assert epoch["step"] >= 2
    assert 0 < epoch["train"]["diversity"] < epoch["train"]["member_mean"]
