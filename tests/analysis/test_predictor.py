import numpy as np
import pytest

from analysis.api import analyze_run
from analysis.io.errors import InputError
from analysis.predictor import Predictor, named_predictor, stored_analysis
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
    with pytest.raises(InputError, match="--save"), stored_analysis(run_folder(tmp_path)):
        pass
    result = analyze_run(tmp_path, report=False)
    with stored_analysis(tmp_path) as stored:
        for name in (each["predictor"] for each in result.certificate_details):
            assert named_predictor(stored, name) == result.predictor(name)
        with pytest.raises(InputError, match="There are: uniform, vote"):
            named_predictor(stored, "best")
