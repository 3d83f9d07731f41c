"""Tiny backbones and data, made on the spot."""

import numpy as np
import pandas as pd
import pytest

WORDS = {"fruit": ["apple", "pear", "plum"], "tool": ["saw", "drill", "axe"]}
FILLERS = ["the", "a", "my", "is", "here", "there"]
FACTORY = """
from torch import nn

calls = []

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        x *= 2  # In place, on what the block below returned.
        return self.norm(self.conv(x).relu())

def net(pretrained=True):
    calls.append(pretrained)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), Block(), Block(), Block())
    module.image_size, module.mean, module.std = 12, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
    return module
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLAGE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """The folder of a three-block BERT with its tokenizer."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizerFast

    folder = tmp_path_factory.mktemp("bert")
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *FILLERS,
        *WORDS["fruit"],
        *WORDS["tool"],
    ]
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=48,
        initializer_range=0.2,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def texts(tmp_path):
    """A CSV file of 120 texts of 2 to 30 words, half of which tell the class."""
    rng, rows = np.random.default_rng(0), []
    for label in list(WORDS) * 60:
        count = rng.integers(1, 16)
        words = [*rng.choice(WORDS[label], count), *rng.choice(FILLERS, count)]
        rows.append((" ".join(rng.permutation(words)), label))
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "texts.csv", index=False)
    return tmp_path / "texts.csv"


@pytest.fixture
def on_text(bert, texts):
    return {
        "data.source": texts,
        "data.text": "text",
        "ensemble.backbone": f"hf:{bert}",
        "ensemble.size": 3,
    }


@pytest.fixture
def pictures():
    """[60, 10, 10, 3] noise whose class is its brighter channel, and the classes."""
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    pixels = rng.integers(0, 128, (60, 10, 10, 3), dtype=np.uint8)
    pixels[np.arange(60), :, :, labels] += 100
    return pixels, labels


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "nets.py").write_text(FACTORY)
    return f"{tmp_path / 'nets.py'}:net"


@pytest.fixture
def stored():
    """The rows of a run's test split, and its stored [M, N, C] outputs."""
    from analysis.storage import read_predictions

    def stored(run):
        file = getattr(run, "path", run) / "predictions" / "test.parquet"
        return pd.read_parquet(file, columns=["row"])["row"].to_numpy(), read_predictions(
            file
        ).outputs()

    return stored
