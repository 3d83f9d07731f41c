"""The targets of data.task=multilabel: 0/1 columns, or one column of tags."""

import numpy as np
import pandas as pd
import pytest
import torch

from analysis.io.errors import InputError
from members.data.disk import survey
from members.data.labelled import open_labelled
from members.data.settings import MEMORY, DataSettings

TAGS = {"task": "multilabel", "target": "tags", "tag_separator": ";"}
COLUMNS = {"task": "multilabel", "target": ["b", "a"]}
WHOLE = {"validation": 0, "test": 0}


def with_tags(*cells):
    return pd.DataFrame({"x": np.arange(len(cells)) / 7, "tags": cells})


def with_columns(**columns):
    return pd.DataFrame({"x": [0.1, 0.7, 0.4], "a": [1, 0, 1], "b": [0, 1, 1]} | columns)


def labels_by_row(data):
    train = data.splits["train"]
    return dict(zip(train.rows.tolist(), train.targets.tolist(), strict=True))


def new_labels(data, settings, rows, labels=None):
    settings = DataSettings(source=MEMORY, **settings)
    return open_labelled(data.preprocessor, data.info, settings, rows, labels, 100)


@pytest.mark.parametrize("memory_gb", [None, 0])
def test_tags_are_trimmed_and_an_empty_cell_has_none(load, memory_gb):
    text = "x,tags\n0.1,urgent; refund\n0.2,\n0.3,refund;refund;\n0.4,?\n0.5,NA;urgent\n0.6,NA\n"
    data = load(text, memory_gb=memory_gb, **TAGS, **WHOLE)
    assert data.info.names == ["NA", "refund", "urgent"]
    expected = {0: [0, 1, 1], 1: [0, 0, 0], 2: [0, 1, 0], 4: [1, 0, 1], 5: [1, 0, 0]}
    assert labels_by_row(data) == expected
    said = " ".join(data.warnings)
    assert "an empty cell of tags counts as a row that has none" in said
    assert "left out 1 row without a target" in said


def test_empty_cells_can_be_declared_unlabelled(load):
    data = load(with_tags("a;b", "", None, "b"), missing=[""], **TAGS, **WHOLE)
    assert labels_by_row(data) == {0: [1, 1], 3: [0, 1]}


@pytest.mark.parametrize("memory_gb", [None, 0])
def test_lists_of_text_need_no_separator(load, memory_gb):
    frame = with_tags(["a;b", "c"], [], None, ["c"])
    data = load(frame, task="multilabel", target="tags", memory_gb=memory_gb, **WHOLE)
    assert data.info.names == ["a;b", "c"]
    assert labels_by_row(data) == {0: [1, 1], 1: [0, 0], 3: [0, 1]}


def test_a_tag_outside_the_sample_is_found_from_disk(load, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 8)
    frame = with_tags(*["a;b", "b"] * 100, "a;rare", "")
    in_memory, on_disk = (load(frame, memory_gb=size, **TAGS, **WHOLE) for size in (None, 0))
    assert on_disk.is_from_disk and on_disk.info.names == ["a", "b", "rare"]
    assert labels_by_row(on_disk) == labels_by_row(in_memory)
    assert any("empty cell" in warning for warning in on_disk.warnings)


@pytest.mark.parametrize("memory_gb", [None, 0])
def test_a_row_with_an_empty_label_is_left_out(load, memory_gb):
    data = load(
        "x,a,b\n0.1,1,FALSE\n0.7,,true\n0.4,0.0,True\n", memory_gb=memory_gb, **COLUMNS, **WHOLE
    )
    assert data.info.names == ["b", "a"] and labels_by_row(data) == {0: [0, 1], 2: [1, 0]}
    assert any("If an empty cell means 0" in warning for warning in data.warnings)


@pytest.mark.parametrize(
    ("frame", "settings", "cause"),
    [
        (with_columns(a=[1, 2, 0]), COLUMNS, "row 2: column 'a' holds '2', but"),
        (with_columns(a=[1, -1, 1]), COLUMNS, "holds '-1', but"),
        (with_columns(a=[1, 0.5, 0]), COLUMNS, "holds '0.5', but"),
        (with_columns(), COLUMNS | {"tag_separator": ";"}, "for one column of tags"),
        (with_tags("a;b", "a"), TAGS | {"tag_separator": None}, "set data.tag_separator"),
        (with_tags("a;b", "a"), TAGS | {"task": None}, "needs data.task=multilabel"),
        (with_tags("['a', 'b']", "['a']"), TAGS, "a list written as text"),
        (with_tags([0, 1], [1, 1]), TAGS, "but tags are text"),
    ],
)
def test_what_is_no_label_is_refused(load, frame, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(frame, **settings, **WHOLE)


def test_new_tags_are_matched_and_unknown_ones_named(load):
    # Inputs that are called like the tags are not the targets.
    flags = {"a": [0, 0, 1], "b": [1, 0, 0]}
    data = load(with_tags("a;b", "a", "b").assign(**flags), **TAGS, **WHOLE)
    new = new_labels(data, TAGS, with_tags("A;c", "b", "c").assign(**flags))
    assert new.targets.tolist() == [[1, 0], [0, 1], [0, 0]]
    assert "always misses, tags of 2 rows: 'c'" in new.said.warnings[0]
    with pytest.raises(InputError, match="unlike all the model's labels"):
        new_labels(data, TAGS, with_tags("a|b", "c", "c").assign(**flags))
    with pytest.raises(InputError, match="Is it unlabelled"):
        new_labels(data, TAGS, with_tags("", "", "").assign(**flags))


def test_new_columns_are_found_by_name(load):
    frame = with_columns()
    data = load(frame, **COLUMNS, **WHOLE)
    for labels in (None, frame[["a", "b"]], frame[["b", "a"]].to_numpy()):
        assert new_labels(data, COLUMNS, frame, labels).targets.tolist() == [[0, 1], [1, 0], [1, 1]]
    with pytest.raises(InputError, match="no column for the label 'b'"):
        new_labels(data, COLUMNS, frame, frame[["a", "b"]].rename(columns={"b": "c"}))


def test_a_dataset_s_classes_name_its_labels(load):
    dataset = torch.utils.data.TensorDataset(torch.eye(3), torch.tensor([[1, 0], [1, 1], [0, 0]]))
    dataset.classes = ["dog", "cat"]
    data = load(dataset, task="multilabel", **WHOLE)
    assert data.info.names == ["dog", "cat"]
    assert labels_by_row(data) == {0: [1, 0], 1: [1, 1], 2: [0, 0]}


@pytest.mark.parametrize(
    ("frame", "settings", "task", "warns"),
    [
        (with_columns(), {"target": ["a", "b"]}, "regression", True),
        (with_columns(), {"target": ["a", "b"], "task": "regression"}, "regression", False),
        (with_columns(a=[0, 1, 2]), {"target": ["a", "b"]}, "regression", False),
        (with_tags("a;b", "a", "b"), {"target": "tags"}, "classification", True),
        (with_tags("Oslo, NO", "Bergen, NO"), {"target": "tags"}, "classification", False),
    ],
)
def test_without_the_key_a_warning_names_it(load, frame, settings, task, warns):
    data = load(frame, **settings, **WHOLE)
    assert data.info.task == task
    assert any("data.task to multilabel" in warning for warning in data.warnings) == warns
