"""Batches that are prepared ahead, and Datasets with a collate function."""

import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import ensemblage
from members.data.prefetch import Prefetcher

X = np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
SMALL = {"ensemble.size": 2, "train.batch_size": 16}


class Records(torch.utils.data.Dataset):
    """Reads through one open file, whose position forked processes would share."""

    def __init__(self, stream):
        self.stream, self.targets = stream, Y

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.stream.seek(row * X[0].nbytes)
        time.sleep(1e-4)
        values = np.frombuffer(self.stream.read(X[0].nbytes), np.float32)
        return torch.tensor(values) + 0.1 * torch.randn(4), Y[row]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + np.random.normal(size=4), Y[row]


def test_loader_processes_change_no_bit_and_end_with_the_run(fit, outputs, tmp_path):
    X.tofile(tmp_path / "records")
    with (tmp_path / "records").open("rb", buffering=0) as stream:
        here, ahead = (fit(SMALL | {"data.loader_workers": n}, Records(stream)) for n in (0, 3))
    np.testing.assert_array_equal(outputs(ahead, "train"), outputs(here, "train"))
    assert multiprocessing.active_children() == []


def test_images_are_decoded_ahead_alike(fit, outputs):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 4, 4, 3), dtype=np.uint8)
    given = SMALL | {"data.augment": ["crop", "flip"], "data.unlabelled": "shuffled"}
    ahead = fit(given | {"data": {"memory_gb": 0, "loader_workers": 2}}, (pixels, Y[:60]))
    np.testing.assert_array_equal(outputs(ahead), outputs(fit(given, (pixels, Y[:60]))))


def test_ray_workers_read_ahead_too(fit, outputs, ray_cluster):
    there = fit(SMALL | {"data.loader_workers": 2, "cluster.workers": 2}, Noisy())
    np.testing.assert_allclose(outputs(there), outputs(fit(SMALL, Noisy())), atol=1e-5, rtol=0)


def readers(prefetcher, seconds, fails_elsewhere=False):
    here = os.getpid()

    def read(task):
        time.sleep(seconds)
        if fails_elsewhere and os.getpid() != here:
            raise ConnectionError("not this process's connection")
        return task, os.getpid()

    tasks, processes = zip(*prefetcher.map(read, range(8)), strict=True)
    assert tasks == tuple(range(8))
    return len(set(processes) - {here})


def test_by_default_processes_start_once_reading_is_slow(monkeypatch):
    assert readers(Prefetcher(None, cores=3), 0) == 0
    monkeypatch.setattr("members.data.prefetch._WORTH_STARTING_SECONDS", 0)
    assert readers(Prefetcher(None, cores=1), 0.01) == 4
    assert readers(Prefetcher(None, cores=5), 0.01) == 5
    assert readers(Prefetcher(0, cores=3), 0.01) == 0
    assert readers(Prefetcher(None, cores=3), 0.01, fails_elsewhere=True) == 0
    with pytest.raises(ValueError, match=r"not this process's connection.*loader_workers=0"):
        readers(Prefetcher(2), 0, fails_elsewhere=True)


class Sequences(torch.utils.data.Dataset):
    """The label is the last token."""

    def __init__(self, as_dict=False, sort=False, batch_first=True):
        rng = np.random.default_rng(0)
        self.items = [torch.tensor(rng.integers(1, 4, rng.integers(1, 9))) for _ in range(200)]
        self.as_dict, self.sort, self.batch_first = as_dict, sort, batch_first

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        tokens, label = self.items[row], int(self.items[row][-1]) - 1
        return {"text": tokens, "label": label} if self.as_dict else (tokens, label)

    def collate_fn(self, items):
        items = [tuple(item.values()) for item in items] if self.as_dict else items
        texts, labels = zip(*sorted(items, key=lambda i: self.sort * len(i[0])), strict=True)
        tokens, lengths = pad_sequence(texts, self.batch_first), torch.tensor([*map(len, texts)])
        if self.as_dict:
            return {"tokens": tokens, "lengths": lengths, "labels": torch.tensor(labels)}
        return tokens, lengths, torch.tensor(labels)


class LastToken(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embedding = nn.Embedding(4, outputs)

    def forward(self, tokens, lengths):
        return self.embedding(tokens.gather(1, lengths[:, None] - 1)[:, 0])


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_collate_function_pads_inputs_of_varying_length(fit, as_dict):
    data = torch.utils.data.Subset(Sequences(as_dict), range(150))
    run = fit(SMALL | {"ensemble.model": LastToken, "train.lr": 0.5}, data)

    found = ensemblage.predict(run.path, data.dataset, models=[LastToken])

    assert list(found.prediction) == [int(tokens[-1]) - 1 for tokens in data.dataset.items]


@pytest.mark.parametrize(
    ("options", "given", "cause"),
    [
        ({"sort": True}, {}, "must keep the order"),
        ({"batch_first": False}, {}, "Put the examples first"),
        ({}, {"ensemble.folds": 2}, "Pad in the Dataset's items"),
    ],
)
def test_batches_that_would_be_misread_are_refused(fit, options, given, cause):
    with pytest.raises(ValueError, match=cause):
        fit(given | {"ensemble.model": LastToken}, Sequences(**options))
