"""Backbones get the inputs that their authors declare."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from members.backbones import hub
from members.backbones.architecture import Purpose
from members.backbones.backbone import Backbone
from members.backbones.splits import TokenSplit, compute_features
from members.randomness import CPU
from orchestrator.config.files import load_config
from orchestrator.training.defaults import load_for

pytestmark = pytest.mark.slow  # Importing transformers and timm takes seconds.

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = ["my saw", "the plum is here there", "axe"]


def features(backbone, texts):
    return compute_features(backbone, TokenSplit(texts, backbone), np.arange(len(texts)), CPU)


def declare(folder, pooling, **files):
    """Adds the files of sentence-transformers to a model."""
    files["modules"] = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (folder / "1_Pooling").mkdir()
    for name, content in (files | {"1_Pooling/config": pooling}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return f"hf:{folder}"


@pytest.fixture
def own(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "own")


@pytest.mark.parametrize(
    ("declared", "formula"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda h: h[0]),
        ({"pooling_mode_lasttoken": True}, lambda h: h[-1]),
        ({"pooling_mode": ["max", "mean"]}, lambda h: np.r_[h.max(0), h.mean(0)]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda h: h.sum(0) / len(h) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda h: np.average(h, 0, np.arange(len(h)) + 1)),
    ],
)
def test_a_sentence_model_gets_its_pooling_prompt_and_limit(own, declared, formula):
    from transformers import AutoModel, AutoTokenizer

    name = declare(
        own,
        declared,
        sentence_bert_config={"max_seq_length": 6},
        config_sentence_transformers={"prompts": {"q": "a "}, "default_prompt_name": "q"},
    )
    tokenizer, model = AutoTokenizer.from_pretrained(own), AutoModel.from_pretrained(own)
    expected = []
    for text in TEXTS:
        tokens = tokenizer(f"a {text}", truncation=True, max_length=6, return_tensors="pt")
        expected.append(formula(model(**tokens).last_hidden_state[0].detach().numpy()))
    np.testing.assert_allclose(features(Backbone.pretrained(name, {}), TEXTS), expected, atol=1e-5)


def test_a_run_goes_on_with_the_pooling_that_it_began_with(fit, on_text, own):
    on_text |= {"ensemble.backbone": f"hf:{own}", "ensemble.model": "head", "train.epochs": 1}
    earlier = fit(on_text)
    declare(own, {"pooling_mode": "cls"})
    begun = load_for(load_config(on_text), released=True)

    def pooling(settings, **arguments):
        data = load_for(load_config(on_text, settings), **arguments)
        (backbone,) = data.preprocessor.backbones.values()
        return backbone.architecture.pooling

    assert pooling({}) == "first"
    assert pooling({}, resumes=begun.fingerprint) == "mean"
    assert pooling({"ensemble.start_from": str(earlier.path)}) == "mean"


@pytest.mark.parametrize(
    ("kind", "sizes", "args", "limit"),
    [
        ("xlnet", {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8}, {}, 512),
        ("roberta", SMALL | {"max_position_embeddings": 18}, {}, 16),
        ("bert", SMALL | {"max_position_embeddings": 16}, {"max_tokens": 32}, 16),
        ("gpt_neox", SMALL | {"max_position_embeddings": 16}, {"max_tokens": 32}, 32),
    ],
)
def test_texts_are_cut_to_what_the_network_takes(own, kind, sizes, args, limit):
    from transformers import AutoConfig, AutoModel

    AutoModel.from_config(AutoConfig.for_model(kind, vocab_size=20, **sizes)).save_pretrained(own)
    backbone = Backbone.pretrained(f"hf:{own}", args)
    assert TokenSplit(["saw " * 600], backbone).lengths.tolist() == [limit]
    assert features(backbone, ["saw " * 600]).isfinite().all()
    assert bool(backbone.warnings) == (kind == "bert")


def test_adapters_alone_are_refused_as_such(own, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    get_peft_model(AutoModel.from_pretrained(own), LoraConfig()).save_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match="holds adapters"):
        Backbone.pretrained(f"hf:{tmp_path / 'lora'}", {})


def pixels_given(pictures, folder):
    settings = {"ensemble": {"backbone": f"hf:{folder}", "finetune": "full"}}
    data = load_for(load_config({"data.source": "<memory>"}, settings), pictures)
    test = data.splits["test"]
    return test.inputs(np.arange(len(test))), [Image.fromarray(p) for p in pictures[0][test.rows]]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 10}, "crop_size": {"height": 10, "width": 10}}),
        ("EfficientNet", {"size": {"height": 10, "width": 10}, "include_top": True}),
    ],
)
def test_a_network_gets_the_pixels_that_its_processor_makes(pictures, tmp_path, kind, settings):
    import transformers

    config = transformers.ViTConfig(image_size=10, patch_size=5, **SMALL)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained(tmp_path)
    given, images = pixels_given(pictures, tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    expected = processor(images, return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(given, expected, atol=1e-3)


def test_clip_gives_its_class_token_for_images_and_its_last_for_text(own):
    from transformers import AutoTokenizer, CLIPConfig, CLIPImageProcessor, CLIPModel

    text = SMALL | {"vocab_size": 20, "bos_token_id": 2, "eos_token_id": 3}
    vision = SMALL | {"image_size": 10, "patch_size": 5}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision)).eval()
    model.requires_grad_(False).save_pretrained(own)
    CLIPImageProcessor(size=10, crop_size=10).save_pretrained(own)

    images, backbone = torch.randn(2, 3, 10, 10), Backbone.pretrained(f"hf:{own}", {})
    expected = model.vision_model(images).last_hidden_state[:, 0]
    torch.testing.assert_close(backbone.features(backbone.network(), images), expected)
    tokens = AutoTokenizer.from_pretrained(own)(TEXTS, padding=True, return_tensors="pt")
    expected = model.text_model(tokens["input_ids"], tokens["attention_mask"]).pooler_output
    backbone = Backbone.pretrained(f"hf:{own}", {}, Purpose(text=True))
    np.testing.assert_allclose(features(backbone, TEXTS), expected, atol=1e-5)


def test_googlenets_weights_from_a_file_transform_their_input(tmp_path):
    from torchvision.models import googlenet

    torch.save(googlenet(aux_logits=False, init_weights=False).state_dict(), tmp_path / "w.pth")
    backbone = Backbone.pretrained("torchvision:googlenet", {"weights": str(tmp_path / "w.pth")})
    assert backbone.network().transform_input


def test_pixels_from_0_to_1_get_the_backbones_normalisation(pictures, factory):
    settings = {"data.image_size": 10, "ensemble": {"backbone": factory, "finetune": "full"}}
    config, (pixels, labels) = load_config({"data.source": "<memory>"}, settings), pictures
    levels, fractions = (
        load_for(config, (given, labels)).splits["test"].inputs(np.arange(4))
        for given in (pixels, pixels / 255)
    )
    np.testing.assert_allclose(fractions, levels, atol=1e-5)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of `some/model` in an otherwise empty cache, with the hub switched off."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = tmp_path / "hub" / "models--some--model"
    (model / "refs").mkdir(parents=True)
    (model / "refs" / "main").write_text("0" * 40)
    return model / "snapshots" / ("0" * 40)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_whole_and_sharded_checkpoints_count_as_cached(bert, snapshot, weights):
    shutil.copytree(bert, snapshot)
    (snapshot / "model.safetensors").rename(snapshot / weights)
    assert hub.is_cached("some/model", "main")
    (snapshot / weights).rename(snapshot / "one")
    index = {"weight_map": {"a": "one", "b": "two"}}
    (snapshot / f"{weights}.index.json").write_text(json.dumps(index))
    assert not hub.is_cached("some/model", "main")
    (snapshot / "two").touch()
    assert hub.is_cached("some/model", "main")


def test_a_cache_that_may_lack_the_declared_pooling_says_so(bert, snapshot):
    from members.backbones.architecture import Pretrained
    from members.backbones.sentence_models import apply_sentence_settings

    shutil.copytree(bert, snapshot)
    found = Pretrained(Backbone.pretrained(f"hf:{bert}", {}).architecture, torch.nn.Identity())
    with pytest.raises(hub.HubUnreachableError, match=r"modules\.json"):
        apply_sentence_settings(found, "some/model", "main")
    declare(snapshot, {"pooling_mode": "max"}, sentence_bert_config={})
    (snapshot / "config_sentence_transformers.json").write_text("{}")
    apply_sentence_settings(found, "some/model", "main")
    assert found.architecture.pooling == "max"


def test_damaged_cached_features_are_computed_again(on_text, tmp_path):
    def train_features():
        return load_for(load_config(on_text)).splits["train"].features

    expected = train_features()
    files = list((tmp_path / "cache" / "features").iterdir())
    for file in files:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 0x40
        file.write_bytes(content)
    assert len(files) == 3
    np.testing.assert_array_equal(train_features(), expected)
