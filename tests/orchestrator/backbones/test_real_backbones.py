"""Published backbones, where they are in the hub's cache or can be downloaded."""

import numpy as np
import pytest
import requests

from members.backbones.backbone import Backbone
from members.backbones.splits import TokenSplit, compute_features
from members.randomness import CPU

pytestmark = pytest.mark.slow  # Importing transformers and timm takes seconds.


def available(monkeypatch, repository):
    from huggingface_hub import constants, try_to_load_from_cache

    if isinstance(try_to_load_from_cache(repository, "model.safetensors"), str):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        return
    try:
        address = f"{constants.ENDPOINT}/{repository}/resolve/main/config.json"
        requests.get(address, timeout=5).raise_for_status()
    except requests.RequestException:
        pytest.skip(f"{repository} cannot be downloaded")


def test_minilm_puts_like_questions_together(monkeypatch):
    available(monkeypatch, "sentence-transformers/all-MiniLM-L6-v2")
    backbone = Backbone.pretrained("hf:sentence-transformers/all-MiniLM-L6-v2", {})
    texts = TokenSplit(
        ["I lost my card", "My card is missing", "What is the exchange rate?"], backbone
    )
    assert backbone.check(texts.inputs(np.arange(3))) == 384
    similarity = np.corrcoef(compute_features(backbone, texts, np.arange(3), CPU))
    assert similarity[0, 1] > 0.7 > 0.3 > similarity[0, 2]


def test_resnet18_brings_its_size_and_normalisation(monkeypatch):
    import torch

    available(monkeypatch, "timm/resnet18.a1_in1k")
    backbone = Backbone.pretrained("timm:resnet18.a1_in1k", {})
    assert backbone.architecture.image_size == (224, 224)
    assert backbone.architecture.mean == [0.485, 0.456, 0.406]
    assert backbone.check(torch.randn(2, 3, 64, 64)) == 512
