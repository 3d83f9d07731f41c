import numpy as np
import pandas as pd
import pytest
from torch import nn

import ensemblage


def test_a_notebook_trains_predicts_and_analyses(tmp_path, capfd):
    def network(in_features, outputs):
        return nn.Sequential(nn.Linear(in_features, 8), nn.Tanh(), nn.Linear(8, outputs))

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=300), "colour": rng.choice(["a", "b"], 300)})
    frame["kind"] = np.where(frame["size"] + (frame["colour"] == "a") > 0.5, "cat", "dog")
    config = {"data.target": "kind", "ensemble.model": network, "train.lr": 0.05}
    overrides = {"train.epochs": 20, "tracking.uri": "none"}

    run = ensemblage.train(config, overrides, data=frame, out=tmp_path / "run", quiet=True)

    assert capfd.readouterr() == ("", "")
    predicted = ensemblage.load(run, models=[network]).predict(frame.drop(columns="kind"))
    assert (predicted["prediction"] == frame["kind"]).mean() > 0.95
    pd.testing.assert_frame_equal(ensemblage.predict(run, frame), predicted)
    assert ensemblage.analyze(run).to_dict()["losses"] == run.analysis.to_dict()["losses"]
    assert ensemblage.evaluate(run, frame.assign(size=frame["size"] + 0.01)).examples == 300
    assert "cross-entropy" in run._repr_html_()


def test_wrong_input_is_a_value_error(tmp_path):
    with pytest.raises(ValueError, match="instead of a built model"):
        ensemblage.train({"data.source": "digits", "ensemble.model": nn.Linear(64, 10)})
    with pytest.raises(ValueError, match=r"ensemble\.size=0"):
        ensemblage.train("quickstart", {"ensemble.size": 0})
