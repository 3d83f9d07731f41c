"""Requests as MLflow's scoring server handles them, whose client sees no warnings."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import ensemblage

RNG = np.random.default_rng(0)
SHOPS = [510_000_000_000_000_001 + 2 * n for n in range(3)]
BAG_OF_WORDS = """
import torch

class Bag(torch.nn.Embedding):
    def __init__(self, outputs):
        super().__init__(5, outputs)

    def forward(self, words):
        return super().forward(words).sum(dim=(1, 2))
"""


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Gives a run's MLflow model, and a function that posts a request to it."""
    from mlflow.pyfunc import load_model
    from mlflow.pyfunc.scoring_server import invocations

    from orchestrator.tracking.mlflow_model import save_mlflow_model

    monkeypatch.setattr(sys, "path", list(sys.path))

    def served(run):
        save_mlflow_model(run, tmp_path / "model")
        model = load_model(str(tmp_path / "model"))

        def post(**body):
            schema = model.metadata.get_input_schema()
            reply = invocations(json.dumps(body), "application/json", model, schema)
            return pd.DataFrame(json.loads(reply.response)["predictions"])

        return model, post

    return served


def assert_refused(post, cause, **body):
    from mlflow import MlflowException

    with pytest.raises(MlflowException, match=cause) as refusal:
        post(**body)
    assert refusal.value.get_http_status_code() == 400


def test_a_row_is_answered_as_if_alone_or_refused_by_its_column(fit, served):
    frame = pd.DataFrame(
        {
            "shop": pd.Categorical(RNG.choice(SHOPS, 100)),
            "floor": pd.Categorical(RNG.integers(3, size=100)),
            "open": RNG.random(100) < 0.5,
            "city": RNG.choice(["Köln", "Oslo"], 100),
            "sales": RNG.normal(size=100),
        }
    )
    _, post = served(fit({"data.target": "sales"}, frame).path)
    usual = {"shop": SHOPS[1], "floor": 2, "open": True, "city": "Oslo"}
    odd = [usual | {"floor": None, "open": None}, usual | {"city": "Lima"}]

    alone = post(dataframe_records=[usual])
    together = post(dataframe_records=[usual, *odd], params={"warnings": True})

    assert together["prediction"][0] == pytest.approx(alone["prediction"][0], abs=1e-6)
    assert "warnings" not in alone and together["warnings"][0] == []
    assert ["Lima" in str(each) for each in together["warnings"]] == [False, False, True]
    # Beside a null, MLflow's DataFrame holds the codes as floats, without their last digits.
    assert_refused(post, "'shop'", dataframe_records=[usual, usual | {"shop": None}])


def test_fractions_reach_a_model_that_was_trained_on_integers(fit, served):
    x = RNG.integers(9, size=(100, 3))
    run = fit(data=(x, x.sum(axis=1) + 0.5)).path
    model, post = served(run)
    rows = [[1.9, 2.9, 2.9], [1, None, 3]]
    with pytest.warns(UserWarning, match="NaN"):
        expected = ensemblage.predict(run, np.array(rows, float))

    for body in ({"inputs": rows}, {"instances": rows}, {"dataframe_split": {"data": rows}}):
        pd.testing.assert_frame_equal(post(**body), expected)
    pd.testing.assert_frame_equal(model.predict(x), ensemblage.predict(run, x))
    assert_refused(post, "shape", inputs=[[1, 2, 3, 4]])


def test_pixels_may_be_sent_from_0_to_1(fit, served):
    pixels = RNG.integers(0, 256, (40, 4, 4, 3), dtype=np.uint8)
    run = fit(data=(pixels, np.arange(40) % 2)).path
    _, post = served(run)
    for sent in (pixels[:2], pixels[:2] / 255):
        table = post(inputs=sent.tolist())
        pd.testing.assert_frame_equal(table, ensemblage.predict(run, pixels[:2]), atol=1e-6)


def test_fractions_are_refused_where_a_dataset_had_indices(fit, served, tmp_path):
    (tmp_path / "bag.py").write_text(BAG_OF_WORDS)
    words = torch.randint(5, (40, 2))
    dataset = torch.utils.data.TensorDataset(words[:, None], words[:, 0] % 2)
    _, post = served(fit({"ensemble.model": f"{tmp_path / 'bag.py'}:Bag"}, dataset).path)
    assert len(post(inputs=[[[1, 2.0]]])) == 1
    assert_refused(post, "fractions", inputs=[[[1, 2.5]]])
