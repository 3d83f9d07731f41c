"""Class numbers keep the names that their source gives them."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision.datasets import ImageFolder

from members.data.labelled import open_labelled
from members.data.loading import load_data
from members.data.settings import DataSettings

WHOLE = {"validation": 0, "test": 0}
LABELS = np.array([1, 0, -1, 1] * 5)


@pytest.fixture
def reviews(tmp_path):
    features = {"info": {"features": {"label": {"names": ["poor", "good"]}}}}
    table = pa.table({"length": np.arange(20.0) ** 2, "label": LABELS})
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    pq.write_table(table, tmp_path / "reviews.parquet")
    return DataSettings(source=tmp_path / "reviews.parquet", **WHOLE)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_minus_one_is_unlabelled_in_a_hugging_face_table(reviews, task):
    data = load_data(reviews.model_copy(update={"task": task}))
    assert data.splits["train"].targets.ravel().tolist() == [1, 0, 1] * 5
    assert "left out 5 rows" in data.warnings[0]


def test_new_labels_may_be_names_or_numbers(reviews):
    data = load_data(reviews)
    assert data.info.names == ["poor", "good"]
    numbers = pq.read_table(reviews.source).to_pandas()
    names = numbers.assign(label=numbers["label"].map({0: "poor", 1: "good"}))
    for given in (reviews.source, numbers, names):
        found = open_labelled(data.preprocessor, data.info, reviews, given, None, 8)
        assert found.targets.tolist() == [1, 0, 1] * 5
    by_number = replace(data.info, names=[0, 1], numbered=False)
    found = open_labelled(data.preprocessor, by_number, reviews, reviews.source, None, 8)
    assert found.targets.tolist() == [1, 0, 1] * 5


def test_a_run_that_began_with_class_numbers_resumes_with_them(reviews):
    begun = load_data(reviews, released=True)
    assert load_data(reviews, resumes=begun.fingerprint).info.names == [-1, 0, 1]


class Wrapped(Dataset):
    def __init__(self, inner, relabel=int):
        self.inner, self.relabel = inner, relabel

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        image, label = self.inner[index]
        return image, self.relabel(label)


@pytest.fixture
def folder(tmp_path):
    def folder(classes):
        for name in classes:
            (tmp_path / classes / name).mkdir(parents=True)
            for index in range(2):
                Image.new("L", (4, 4)).save(tmp_path / classes / name / f"{index}.png")
        return ImageFolder(tmp_path / classes)

    return folder


def labels_of(data, split="train"):
    return "".join(str(data.info.names[target]) for target in data.splits[split].targets)


def test_wrappers_keep_an_image_folders_classes(load, folder):
    whole = folder("123")
    part = Wrapped(Subset(Subset(whole, [5, 4, 2, 0]), [0, 2, 3]))
    assert labels_of(load(part, **WHOLE)) == "321"
    assert labels_of(load(whole + folder("34"), **WHOLE)) == "1122333344"
    assert labels_of(load(Wrapped(whole, lambda label: label // 2), **WHOLE)) == "000011"


def test_a_split_without_names_takes_those_of_another(load, folder):
    whole = folder("123")
    data = load({"train": list(whole), "test": whole}, validation=0)
    assert labels_of(data) == labels_of(data, "test") == "112233"
