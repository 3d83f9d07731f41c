"""Texts or images beside a table's other columns."""

import base64
import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ensemblage
from orchestrator.config.files import load_config
from orchestrator.predict.serving import answer
from orchestrator.training.defaults import load_for

pytestmark = [
    pytest.mark.slow,  # Importing transformers takes seconds.
    pytest.mark.filterwarnings("ignore:.*missing in"),
]


@pytest.fixture
def tickets(texts):
    """The class is the text's kind and the plan together. Some titles are missing."""
    frame = pd.read_csv(texts)
    frame["plan"] = np.where(np.arange(120) % 4 < 2, "free", "paid")
    frame["age"] = np.arange(120) % 7
    frame["title"] = frame["text"].str.split().str[0].where(np.arange(120) % 5 > 0)
    return frame.assign(label=frame["label"] + " " + frame["plan"])


@pytest.fixture
def beside(bert):
    return {
        "data.text": ["text", "title"],
        "data.use_columns": True,
        "ensemble.backbone": f"hf:{bert}",
        "ensemble.size": 2,
    }


def load(source, settings, changes=None):
    return load_for(load_config({"data.source": "<memory>"} | settings, changes or {}), source)


def test_a_head_gets_each_texts_features_and_then_the_columns(beside, tickets):
    joined = load(tickets, beside).splits["train"]
    plain = {"data.use_columns": False}
    text = load(tickets, beside, plain | {"data.text": "text"})
    table = load(tickets.drop(columns=["text", "title"]), {"ensemble.model": "mlp"})
    first, second, flags, columns = np.split(joined.features, [16, 32, 34], axis=1)

    np.testing.assert_allclose(first, text.splits["train"].features, atol=1e-5)
    np.testing.assert_array_equal(columns, 4 * table.splits["train"].features)
    missing = tickets["title"].isna().to_numpy()[joined.rows]
    np.testing.assert_array_equal(flags, np.c_[np.zeros_like(missing), missing])
    assert not second[missing].any()
    np.testing.assert_allclose(second[~missing].mean(0), 0, atol=1e-4)
    assert "Not used without data.use_columns=true: 'plan'" in " ".join(text.notes)
    assert load(tickets, beside, plain).info.input_shape == [34]


def test_heads_adapters_and_copies_learn_from_both_and_predict_raw_rows(fit, bert, tickets, stored):
    kinds = [{"finetune": "head"}, {"finetune": "lora", "count": 2}, {"finetune": "full"}]
    members = [{"backbone": f"hf:{bert}", "lr": 0.01} | kind for kind in kinds]
    members[2]["lr"] = 3e-4
    data = {"text": ["text", "title"], "use_columns": True}
    run = fit({"data": data, "ensemble.members": members, "train.epochs": 12}, tickets)
    rows, expected = stored(run)
    ensemble, test = ensemblage.load(run.path), tickets.iloc[rows]

    np.testing.assert_allclose(ensemble.outputs(test), expected, atol=1e-4)
    np.testing.assert_allclose(ensemble.outputs(dict(test.iloc[3])), expected[:, 3:4], atol=1e-4)
    # Either the texts or the columns alone would be right half of the time.
    right = np.array(ensemble.names)[expected.argmax(-1)] == test["label"].to_numpy()
    assert right.mean(1).min() > 0.75
    assert ensemble.trained.preprocessor.input_columns() == ["text", "title", "plan", "age"]
    with pytest.raises(ValueError, match="lacks the column 'plan'"):
        ensemble.predict(test.drop(columns="plan"))


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


@pytest.fixture
def photos(pictures, tmp_path):
    """A table with a path for most rows, and the same files' content."""
    content = [png(pixels) if k % 6 else None for k, pixels in enumerate(pictures[0])]
    names = [each and str(tmp_path / f"{k}.png") for k, each in enumerate(content)]
    for name, each in zip(names, content, strict=True):
        if each:
            (tmp_path / name).write_bytes(each)
    return pd.DataFrame({"img": names, "age": np.arange(60) % 7, "label": pictures[1]}), content


@pytest.mark.parametrize("finetune", ["head", "full"])
def test_images_may_be_paths_bytes_or_missing(fit, factory, photos, stored, tmp_path, finetune):
    frame, content = photos
    embedded = frame.assign(img=[each and {"bytes": each, "path": None} for each in content])
    embedded.to_parquet(tmp_path / "photos.parquet")
    settings = {
        "data": {"use_columns": True, "augment": ["flip"]},
        "ensemble": {"backbone": factory, "finetune": finetune, "size": 2, "folds": 2},
        "train.epochs": 1,
    }
    run = fit(settings, frame)
    rows, expected = stored(run)
    from_parquet = fit(settings | {"data.source": tmp_path / "photos.parquet"})

    np.testing.assert_allclose(stored(from_parquet)[1], expected, atol=1e-5)
    ensemble = ensemblage.load(run.path)
    encoded = frame.assign(img=[each and base64.b64encode(each).decode() for each in content])
    for given in (frame, encoded, tmp_path / "photos.parquet"):
        np.testing.assert_allclose(ensemble.outputs(given)[:, rows], expected, atol=1e-4)
    with pytest.warns(UserWarning, match="1 image missing in 'img'"):
        alone = ensemble.outputs({"img": None, "age": 0})
    np.testing.assert_allclose(alone, ensemble.outputs(frame)[:, :1], atol=1e-5)
    with pytest.raises(ValueError, match="neither an image's path nor"):
        ensemble.predict({"img": "notes.txt", "age": 0})
    pd.testing.assert_frame_equal(answer(ensemble, encoded, {}), ensemble.predict(encoded))
    with pytest.raises(ValueError, match="a served model opens no files"):
        answer(ensemble, frame, {})


def test_the_served_model_and_evaluate_take_raw_rows(beside, tickets, tmp_path):
    import mlflow.pyfunc

    from orchestrator.tracking.mlflow_model import save_mlflow_model

    settings = {"train.epochs": 1, "tracking.uri": "none"}
    run = ensemblage.train(beside, settings, data=tickets, out=tmp_path / "run", quiet=True)
    save_mlflow_model(tmp_path / "run", tmp_path / "served")
    served, expected = (
        mlflow.pyfunc.load_model(tmp_path / "served"),
        ensemblage.predict(run, tickets),
    )

    pd.testing.assert_frame_equal(served.predict(tickets)[expected.columns], expected)
    assert len(served.predict(served.input_example)) == 1
    metrics = ensemblage.evaluate(run, tickets).to_dict()["metrics"]["ensemble"]
    assert metrics["accuracy"] == pytest.approx((expected["prediction"] == tickets["label"]).mean())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.text": None, "ensemble.backbone": None}, "every member needs a backbone"),
        ({"data.text": None}, "no column of images"),
        ({"data.text": ["text", "text"]}, "twice"),
        ({"data.text": []}, "at least one column"),
    ],
)
def test_a_wrong_config_names_its_cause(beside, tickets, changes, message):
    with pytest.raises(ValueError, match=message):
        load(tickets, beside, changes)
