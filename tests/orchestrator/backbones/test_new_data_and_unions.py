import numpy as np
import pandas as pd
import pytest

import ensemblage
from members.ensemble import join_models, model_inputs
from orchestrator.evaluate import evaluate

pytestmark = pytest.mark.slow  # Importing transformers takes seconds.


def test_texts_are_evaluated_from_a_table_or_a_list(fit, on_text, texts):
    run, frame = fit(on_text).path, pd.read_csv(texts)
    expected = (ensemblage.predict(run, frame).prediction == frame.label).mean()
    for data in (texts, (list(frame.text), frame.label)):
        result = evaluate(run, data)
        assert result.metrics["ensemble"]["accuracy"] == pytest.approx(expected)
        assert result.repeats["seen"] >= 102


def test_joined_models_keep_their_backbone_and_their_own_code(fit, pictures, factory, tmp_path):
    (tmp_path / "heads").mkdir()
    (head := tmp_path / "heads/head.py").write_text("from torch.nn import Linear\n")
    runs = [
        fit({"ensemble.backbone": factory, "ensemble.size": 2} | more, pictures).path
        for more in ({}, {"ensemble.model": f"{head}:Linear"}, {"ensemble.finetune": "full"})
    ]
    first, second, finetuned = (run / "model" for run in runs)
    assert model_inputs(first) == model_inputs(second) != model_inputs(finetuned)

    join_models({"a": first, "b": second}, [(1, 1), (0, 0)], tmp_path / "joined/model")
    head.unlink()
    a, b, both = (
        ensemblage.load(run).outputs(pictures[0]) for run in (*runs[:2], tmp_path / "joined")
    )
    np.testing.assert_array_equal(both, [b[1], a[0]])
