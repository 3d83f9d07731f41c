import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import members
from analysis.io.errors import InputError

X = torch.arange(120.0).reshape(40, 3)
TOKENS = torch.arange(80).reshape(40, 2)
Y = torch.arange(40) % 3

NOISY = """
import random
import numpy as np
import torch

class Noisy(torch.utils.data.Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 3)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.tensor([torch.rand(()), np.random.rand(), random.random()])
        return self.x[index] + noise, index % 2
"""


class Items:
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.item(index)


@pytest.mark.parametrize(
    ("dataset", "shape", "arrange"),
    [
        (TensorDataset(X, Y), [3], lambda x, _: x),
        (TensorDataset(X, TOKENS, Y), [[3], [2]], lambda *both: both),
        (Items(lambda i: ((X[i].numpy(), TOKENS[i]), int(Y[i]))), [[3], [2]], lambda *both: both),
        (
            Items(lambda i: {"x": X[i], "tokens": TOKENS[i], "text": "hi", "label": Y[i]}),
            {"x": [3], "tokens": [2]},
            lambda x, tokens: {"x": x, "tokens": tokens},
        ),
        (Items(lambda i: ({"x": X[i].double()}, Y[i])), {"x": [3]}, lambda x, _: {"x": x}),
    ],
)
def test_tensor_tuple_and_dict_inputs(load, batch, dataset, shape, arrange):
    data = load(dataset)
    test = data.splits["test"]
    assert (data.info.input_shape, data.info.names) == (shape, [0, 1, 2])
    torch.testing.assert_close(batch(test), arrange(X[test.rows], TOKENS[test.rows]))
    np.testing.assert_array_equal(test.targets, Y[test.rows])
    again = batch(data.preprocessor.prepare(dataset).split)
    torch.testing.assert_close(again, arrange(X, TOKENS))


@pytest.mark.slow
def test_random_transforms_give_every_process_the_same_batch(load, batch, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    source = f"{tmp_path / 'noisy.py'}:Noisy"
    script = f"""
import numpy as np
from members.data.loading import load_data
from members.data.settings import DataSettings
train = load_data(DataSettings(source={source!r}, source_args={{"count": 20}})).splits["train"]
print(train.inputs(np.arange(len(train)), 5).tolist())
"""
    environment = os.environ | {"PYTHONPATH": str(Path(members.__file__).parents[1])}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    data = load(source, source_args={"count": 20})
    train = data.splits["train"]
    assert printed.strip() == str(batch(train, 5).tolist())
    assert (batch(train, 5) != batch(train, 6)).all()
    assert batch(train)[3:4].equal(train.inputs(np.array([3])))
    assert any("transforms held-out examples at random" in warning for warning in data.warnings)


def test_global_random_state_is_left_alone(load, batch):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    batch(load(Items(lambda i: (X[i] + torch.rand(3), i % 2))).splits["train"], 1)
    assert states() == before


PRIVATE = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (Items(lambda i: (PRIVATE.random(3), i % 2)), "members would not see the same batch"),
        (Items(lambda i: (X[i], random.random())), "targets are random"),
        (Items(lambda i: (torch.zeros(i + 1), i % 2)), "Resize them"),
        (Items(lambda i: X[i]), r"must be \(input, target\)"),
        (Items(lambda i: ("words", i % 2)), "must be numeric"),
        (Items(lambda i: {"x": X[i], "answer": 1}), "Set data.target"),
        (DataLoader(TensorDataset(X, Y)), "cannot be indexed"),
        ((TensorDataset(X, Y), TensorDataset(X, Y)), "in a dict"),
        ({"fit": TensorDataset(X, Y)}, "keyed train, validation and test"),
        ((X, Y[:5]), "40 examples, but y has 5"),
    ],
)
def test_unusable_dataset_names_the_cause(load, dataset, cause):
    with pytest.raises(InputError, match=cause):
        load(dataset)
