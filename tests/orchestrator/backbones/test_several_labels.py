"""Several labels for a text or an image."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ensemblage

pytestmark = pytest.mark.slow  # Importing transformers takes seconds.


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_texts_with_tags_predict_their_stored_logits(fit, on_text, texts, stored):
    frame = pd.read_csv(texts)
    frame["label"] += np.where(frame.text.str.len() > 80, "|long", "")
    frame.to_csv(texts, index=False)
    run = fit(on_text | {"data.task": "multilabel", "data.tag_separator": "|"})
    model, (rows, logits) = ensemblage.load(run.path), stored(run)
    assert model.names == ["fruit", "long", "tool"]
    np.testing.assert_allclose(model.outputs(frame.iloc[rows]), logits, atol=1e-4)
    by_label = ensemblage.evaluate(run.path, texts).to_dict()["metrics"]["labels"]
    assert by_label["examples"] == [frame["label"].str.contains(n).sum() for n in model.names]


def test_listed_images_with_a_column_for_each_label(fit, pictures, stored, tmp_path):
    pixels, green = pictures
    files = [f"{number}.png" for number in range(len(pixels))]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(tmp_path / file)
    listing = tmp_path / "images.csv"
    frame = pd.DataFrame({"file": files, "green": green, "odd": np.arange(60) // 3 % 2})
    frame.to_csv(listing, index=False)
    run = fit({"data": {"source": listing, "task": "multilabel", "target": ["odd", "green"]}})
    model, (rows, logits) = ensemblage.load(run.path), stored(run)
    assert model.names == ["odd", "green"]
    np.testing.assert_allclose(model.outputs(listing)[:, rows], logits, atol=1e-4)
