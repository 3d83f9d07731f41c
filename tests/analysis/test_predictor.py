import numpy as np
import pytest

from analysis.api import analyze_run
from analysis.io.errors import InputError
from analysis.predictor import Predictor, load_predictor
from tests.analysis.synthetic import run_folder

LOGS = np.log([[[0.6, 0.4]], [[0.6, 0.4]], [[0.1, 0.9]]])
WEIGHTS = (0.3, 0.3, 0.4)


@pytest.mark.parametrize(
    ("settings", "prediction", "probabilities"),
    [
        ({}, 1, [0.4, 0.6]),
        ({"rule": "vote"}, 0, [0.6, 0.4]),
        ({"temperature": 0.5}, 1, [16 / 52, 36 / 52]),
        ({"floor": 0.1}, 1, [0.42, 0.58]),
    ],
)
def test_each_way_of_combining_by_hand(settings, prediction, probabilities):
    combined = Predictor("classification", WEIGHTS, **settings).combine(LOGS)
    assert combined.prediction.item() == prediction
    assert combined.probabilities[0] == pytest.approx(probabilities)
    assert combined.disagreement.item() == pytest.approx(0.6 if prediction else 0.4)


def test_tiny_probabilities_do_not_underflow():
    combined = Predictor.uniform("classification", 2).combine(np.array([[[0, -900.0]]] * 2))
    assert combined.log_probabilities[0, 1] == pytest.approx(-900)


def test_a_run_keeps_the_predictors_that_were_certified(tmp_path):
    with pytest.raises(InputError, match="--save"):
        load_predictor(run_folder(tmp_path))
    result = analyze_run(tmp_path, report=False)
    for each in result.certificate_details:
        assert load_predictor(tmp_path, each["predictor"]) == result.predictor(each["predictor"])
    with pytest.raises(InputError, match="There are: uniform, vote"):
        load_predictor(tmp_path, "best")
