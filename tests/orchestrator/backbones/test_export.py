"""Members on a backbone in ONNX."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from tokenizers import Tokenizer

import ensemblage

pytestmark = pytest.mark.slow


def test_heads_share_one_backbone_in_the_file(fit, pictures, factory, tmp_path):
    run = fit({"ensemble.backbone": factory, "ensemble.size": 3}, pictures).path
    file = ensemblage.export(run, tmp_path / "model.onnx").files[0]
    (found,) = onnxruntime.InferenceSession(file).run(["probabilities"], {"pixels": pictures[0]})
    expected = ensemblage.predict(run, pictures[0]).filter(like="probability")
    np.testing.assert_allclose(found, expected, atol=1e-4)
    (backbone,) = ensemblage.load(run).trained.preprocessor.backbones.values()
    layers = sum(type(each).__name__ == "Conv2d" for each in backbone.network().modules())
    assert sum(node.op_type == "Conv" for node in onnx.load(file).graph.node) == layers > 0


@pytest.mark.parametrize("finetune", ["head", "lora"])
def test_text_comes_as_token_ids(fit, on_text, texts, tmp_path, finetune):
    run = fit(on_text | {"ensemble.finetune": finetune, "ensemble.size": 1}).path
    file, tokenizer_file = ensemblage.export(run, tmp_path / "model.onnx").files
    tokenizer, frame = Tokenizer.from_file(str(tokenizer_file)), pd.read_csv(texts)[:20]
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(list(frame.text))
    feed = {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
    }
    (found,) = onnxruntime.InferenceSession(file).run(["probabilities"], feed)
    np.testing.assert_allclose(found, ensemblage.predict(run, frame).filter(like="prob"), atol=1e-4)
