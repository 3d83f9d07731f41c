import numpy as np
import pytest
import torch

from analysis import analyze
from analysis.bounds.direct import clopper_pearson
from analysis.storage import read_predictions


@pytest.mark.parametrize("found_by", ["inputs", "outputs"])
def test_a_run_on_copies_certifies_only_unseen_inputs(fit, outputs, found_by):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(400, 10)).astype("float32")
    labels = (inputs[:, 0] + rng.normal(size=400) > 0).astype(int)
    data = np.tile(inputs, (3, 1))[:900], np.tile(labels, 3)[:900]
    if found_by == "outputs":
        data = torch.utils.data.TensorDataset(*map(torch.from_numpy, data))
    folder = fit({"data.limit": None, "data.test": 0.4, "ensemble.size": 2}, data)

    rows = read_predictions(folder.path / "predictions" / "test.parquet").rows
    unseen = ~np.isin(rows % 400, np.setdiff1d(np.arange(900), rows) % 400)
    wrong = np.exp(outputs(folder)).mean(axis=0).argmax(axis=1) != labels[rows % 400]
    _, first = np.unique(rows[unseen] % 400, return_index=True)
    bound = max(
        clopper_pearson(w.sum(), len(w), 0.05) for w in (wrong[unseen], wrong[unseen][first])
    )
    for source in (folder.path, folder.path.as_uri()):
        result = analyze(source)
        assert (result.repeats["seen"], result.repeats["found_by"]) == ((~unseen).sum(), found_by)
        assert result.lead_certificate["bound"] == bound
