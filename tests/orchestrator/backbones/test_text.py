import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ensemblage
from members.backbones.splits import TokenSplit
from orchestrator.config.files import load_config
from orchestrator.training.defaults import load_for

pytestmark = pytest.mark.slow  # Importing transformers and timm takes seconds.

SERVE = """
import sys, mlflow.pyfunc, pandas as pd
model = mlflow.pyfunc.load_model(sys.argv[1])
model.predict(pd.read_csv(sys.argv[2])).to_csv(sys.argv[3])
"""


def test_features_are_the_mean_over_each_texts_own_tokens(on_text, bert, texts):
    from transformers import AutoModel, AutoTokenizer

    data = load_for(load_config(on_text))
    (wanted,), test = data.preprocessor.inputs.values(), data.splits["test"]
    tokenizer, model = AutoTokenizer.from_pretrained(bert), AutoModel.from_pretrained(bert)
    with torch.no_grad():
        alone = [
            model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
            for text in pd.read_csv(texts).text[test.rows]
        ]
    np.testing.assert_allclose(
        test.features * wanted.scale + wanted.mean, np.stack(alone), atol=1e-5
    )


def test_a_batch_is_padded_to_its_own_longest_text(on_text):
    train = load_for(load_config(on_text, {"ensemble.finetune": "lora"})).splits["train"]
    assert isinstance(train, TokenSplit)
    short = np.argsort(train.lengths)[:4]
    assert train.inputs(short).shape == (4, train.lengths[short].max())
    assert train.lengths[short].max() < train.lengths.max()


def test_features_are_computed_once_and_follow_the_text(on_text, texts):
    def passes():
        told = []
        load_for(load_config(on_text), tell=told.append)
        return len(told)

    assert [passes(), passes()] == [3, 0]
    texts.write_text(texts.read_text().replace("apple", "plum"))
    assert passes() == 3


@pytest.mark.parametrize("finetune", ["head", "lora", "full"])
def test_a_saved_model_gives_its_stored_predictions_from_raw_text(
    fit, on_text, bert, texts, tmp_path, stored, finetune
):
    own = shutil.copytree(bert, tmp_path / "hub")
    run = fit(
        on_text
        | {"ensemble.backbone": f"hf:{own}", "ensemble.finetune": finetune, "train.epochs": 4}
    )
    shutil.rmtree(own)
    rows, expected = stored(run)
    frame = pd.read_csv(texts).iloc[rows]
    ensemble = ensemblage.load(run.path, trust_code=False)
    frame[["text"]].to_csv(tmp_path / "new.csv", index=False)
    for inputs in (frame, list(frame.text), frame.text, tmp_path / "new.csv"):
        np.testing.assert_allclose(ensemble.outputs(inputs), expected, atol=1e-4)
    assert (ensemble.predict(frame).prediction == frame.label).mean() > 0.8
    frozen = list(run.path.rglob("model.safetensors"))
    assert len(frozen) == (finetune != "full")
    assert str(tmp_path) not in (run.path / "model" / "model.json").read_text()


def test_the_mlflow_model_serves_raw_text_in_a_process_without_a_hub(
    fit, on_text, bert, texts, tmp_path, stored
):
    from orchestrator.tracking.mlflow_model import save_mlflow_model

    run = fit(on_text)
    save_mlflow_model(run.path, tmp_path / "served")
    assert "transformers==" in (tmp_path / "served" / "requirements.txt").read_text()
    offline = {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", SERVE, tmp_path / "served", texts, tmp_path / "out.csv"]
    subprocess.run(command, env=os.environ | offline, cwd=tmp_path, check=True)
    rows, expected = stored(run)
    found = pd.read_csv(tmp_path / "out.csv").filter(like="probability_").iloc[rows]
    np.testing.assert_allclose(found, np.exp(expected).mean(0), atol=1e-5)


def test_lora_trains_with_folds_and_unlabelled_texts(fit, on_text, texts, stored):
    more = {
        "ensemble.folds": 2,
        "ensemble.size": 2,
        "data.unlabelled": str(texts),
        "train.epochs": 1,
    }
    run = fit(on_text | {"ensemble.finetune": "lora"} | more)
    rows, expected = stored(run)
    found = ensemblage.load(run.path).outputs(pd.read_csv(texts).iloc[rows])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("finetune", ["head", "lora"])
def test_certificates_and_uncertainty_work(on_text, texts, tmp_path, finetune):
    settings = {
        "ensemble.finetune": finetune,
        "train.epochs": 1,
        "data.test": 0.3,
        "tracking.uri": "none",
    }
    result = ensemblage.train(on_text, settings, out=tmp_path / "run", quiet=True)
    assert result.analysis.to_dict()["certificate_details"]
    found = ensemblage.predict(result, texts, coverage=0.8, uncertainty=True, abstain=0.2)
    assert found[["set", "entropy", "epistemic", "novelty_p", "abstained"]].notna().all(axis=None)


def test_odd_texts_are_predicted_with_a_warning(fit, on_text):
    ensemble = ensemblage.load(fit(on_text).path)
    with pytest.warns(UserWarning, match="1 text missing"):
        assert len(ensemble.predict(["NA", None, "saw"])) == 3
    with pytest.warns(UserWarning, match="Cut 1 text to the first 48 tokens"):
        ensemble.predict(["saw " * 100])
    with pytest.raises(ValueError, match="give texts as a list"):
        ensemble.predict("my saw")
    with pytest.raises(ValueError, match="lacks the column 'text'"):
        ensemble.predict(pd.DataFrame({"words": ["saw"]}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.text": None, "ensemble.backbone": None}, "data.text=text ensemble.backbone=hf:"),
        ({"data.text": None}, "data.text=text"),
        ({"ensemble.backbone": None}, "every member needs a backbone"),
        ({"data.text": "label"}, "is the target"),
        ({"ensemble.backbone": "bert-base-uncased"}, "timm:NAME, torchvision:NAME, hf:NAME"),
        ({"ensemble.backbone_args": {"trust_remote_code": True}}, "never run"),
        ({"ensemble.finetune": "lora", "ensemble.lora_blocks": 4}, "has 3"),
        ({"ensemble.finetune": "lora", "ensemble.lora_targets": ["q"]}, "the layers are 'query'"),
    ],
)
def test_a_wrong_config_says_what_works(fit, on_text, changes, message):
    with pytest.raises(ValueError, match=message):
        fit(on_text | changes)


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_extra_is_named(fit, on_text, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=rf"pip install 'ensemblage\[{package}\]'"):
        fit(on_text | {"ensemble.finetune": "lora"})


def test_a_stored_config_cannot_ask_for_code_from_a_hub(fit, on_text):
    file = fit(on_text).path / "model" / "model.json"
    description = json.loads(file.read_text())
    (about,) = description["backbones"].values()
    about["config"]["attention"] = "someone/kernel"
    file.write_text(json.dumps(description))
    with pytest.raises(ValueError, match="must be sdpa or eager"):
        ensemblage.load(file.parents[1], trust_code=False)


def test_a_model_of_format_2_predicts_as_it_did():
    sample = Path(__file__).with_name("format_2")
    expected = pd.read_csv(sample / "predictions.csv")
    found = ensemblage.predict(sample, expected[["text"]], trust_code=False)
    np.testing.assert_allclose(found.probability_tool, expected.probability_tool, atol=1e-5)


@pytest.mark.parametrize("finetune", ["head", "lora"])
def test_a_run_on_other_texts_starts_from_the_members_and_their_scaling(
    on_text, texts, tmp_path, finetune
):
    rows, given = pd.read_csv(texts), {"train.epochs": 1, "tracking.uri": "none"}
    first = ensemblage.train(on_text, given | {"ensemble.finetune": finetune}, out=tmp_path / "a")
    given["train.lr"] = 1e-9
    second = ensemblage.train(given, data=rows[:40], out=tmp_path / "b", start_from=first)
    before, after = (ensemblage.load(run).outputs(rows) for run in (first, second))
    np.testing.assert_allclose(after, before, atol=1e-4)
