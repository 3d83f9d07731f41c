"""A row's prediction depends on that row alone, in whatever form and company it comes."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

import ensemblage

ROWS = 90  # More than are read cell by cell.


def table(rng, count, blanks=0.0):
    """Every kind of column, with a fraction of all cells but the first missing."""
    moments = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 10**8, count), "s")
    frame = pd.DataFrame(
        {
            "amount": rng.lognormal(0, 2, count).round(3),
            "count": pd.array(rng.integers(0, 9, count), "Int64"),
            "member": pd.array(rng.random(count) < 0.5, "boolean"),
            "city": rng.choice(["Köln", "São Paulo", 'a "b", c', "# 1"], count),
            "postcode": rng.choice(["00601", "01001", "94000"], count),
            "shop": [f"s{n}" for n in rng.integers(0, 130, count)],
            "account": pd.Categorical(rng.choice([f"{2**60 + n}" for n in range(3)], count)),
            "rate": [f"{n / 2}%" for n in rng.integers(0, 200, count)],
            "weight": [f"{n} kg" for n in rng.integers(1, 99, count)],
            "day": moments.strftime("%d/%m/%Y"),
            "moment": moments.tz_localize("UTC").tz_convert("Europe/Oslo"),
            "clock": moments.strftime("%H:%M"),
        }
    )
    missing = rng.random(frame.shape) < blanks
    missing[:, 0] = False
    return frame.mask(missing)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from mlflow.pyfunc import load_model

    from orchestrator.tracking.mlflow_model import save_mlflow_model

    folder, rng = tmp_path_factory.mktemp("same_row"), np.random.default_rng(0)
    frame = table(rng, 700, blanks=0.02).assign(y=rng.normal(size=700))
    config = {"data.target": "y", "train.epochs": 2, "ensemble.size": 2, "train.baselines": False}
    config |= {"tracking.uri": "none", "cluster.workers": 0}
    run = ensemblage.train(config, data=frame, out=folder / "run", quiet=True)
    save_mlflow_model(folder / "run", folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        yield ensemblage.load(run), load_model(str(folder / "model"))


def served(model, records):
    from mlflow.pyfunc.scoring_server import invocations

    request = json.dumps({"dataframe_records": records}, default=str)
    reply = invocations(request, "application/json", model, model.metadata.get_input_schema())
    return [row["prediction"] for row in json.loads(reply.response)["predictions"]]


@pytest.mark.filterwarnings("ignore:.*(wholly empty|did not see|rare or unseen)")
@pytest.mark.parametrize("seed", range(2))
def test_a_row_gets_one_prediction(models, seed, tmp_path):
    local, logged = models
    assert len(local.trained.preprocessor.encoder.columns) == 12
    rng = np.random.default_rng([1, seed])
    frame = table(rng, ROWS, blanks=0.15)
    frame.loc[rng.integers(ROWS), "city"] = "Lima"
    expected = local.predict(frame).prediction.to_numpy()
    assert len(set(expected)) == ROWS

    for size in (1, 1, 2, rng.integers(3, 60), ROWS):
        rows = rng.choice(ROWS, size, replace=False)
        batch = frame.iloc[rows]
        batch.to_csv(tmp_path / "new.csv", index=False)
        batch.to_parquet(tmp_path / "new.parquet")
        records = batch.astype(object).where(batch.notna(), None).to_dict("records")
        forms = {
            "frame": batch,
            "records": records,
            "dict": records[0] if size == 1 else batch.to_dict("list"),
            "csv": tmp_path / "new.csv",
            "parquet": tmp_path / "new.parquet",
        }
        found = {name: local.predict(form).prediction for name, form in forms.items()}
        found["mlflow"] = logged.predict(batch).prediction
        found["served"] = served(logged, records)
        for name, predictions in found.items():
            # The features are equal, but matrix products round differently by batch size.
            np.testing.assert_allclose(predictions, expected[rows], atol=2e-6, err_msg=name)
