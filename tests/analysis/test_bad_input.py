"""Wrong input gets one line that names the cause."""

import pickle

import numpy as np
import pytest

from analysis import analyze
from analysis.io.errors import InputError
from tests.analysis.synthetic import classifiers, regressors, run_folder, store

PROBS, LABELS = classifiers(2, 30)
VALUES, TRUTH = regressors(2, 30)


def refusal(*source, **options):
    with pytest.raises(InputError) as caught:
        analyze(*source, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def spoiled(array, value):
    array = array.astype(float)
    array[(1, 7) if array.ndim == 3 else 7] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"probs": spoiled(PROBS, np.nan)}, "'member 1' for example 7 (counting from 0) is NaN"),
        ({"probs": spoiled(PROBS, np.inf)}, "is infinite"),
        ({"logits": spoiled(PROBS, np.nan)}, "is NaN"),
        ({"values": spoiled(VALUES, np.nan), "labels": TRUTH}, "example 7"),
        ({"values": VALUES, "labels": spoiled(TRUTH, np.nan)}, "label of example 7"),
        ({"probs": PROBS, "labels": spoiled(LABELS, np.nan)}, "NaN"),
        ({"probs": spoiled(PROBS, 0.5)}, "sums to 1.5, not 1. Are these logits?"),
        ({"probs": np.log(PROBS)}, "negative probability. Are these logits?"),
        ({"probs": PROBS[:, 1:]}, "29 examples, but there are 30 labels"),
        ({"probs": PROBS.transpose(1, 0, 2)}, "[members, examples, classes]: transpose"),
        ({"probs": PROBS[0]}, "add a first axis"),
        ({"probs": [PROBS[0], PROBS[1, 1:]]}, "mismatched lengths"),
        ({"probs": PROBS[:, :0], "labels": LABELS[:0]}, "shape [2, 0, 3]"),
        ({"probs": PROBS, "labels": LABELS + 1}, "start at 1"),
        ({"votes": PROBS.argmax(axis=2), "labels": LABELS + 1}, "start at 1"),
        ({"probs": PROBS, "labels": spoiled(LABELS, 9)}, "Label 9 is out of range"),
        ({"probs": PROBS, "labels": LABELS - 1}, "Label -1 is out of range"),
        ({"probs": PROBS, "labels": np.eye(3)[LABELS]}, "one-hot"),
        ({"probs": PROBS, "labels": LABELS + 0.5}, "fractions"),
        ({"probs": PROBS, "labels": ["cat"] * 30}, "'cat' names no column"),
        ({"values": VALUES, "labels": ["$3"] * 30}, "'$3' is not"),
        ({"values": VALUES, "labels": TRUTH * [1, 2]}, "2 targets"),
        ({"probs": PROBS, "logits": PROBS}, "exactly one of"),
        ({"predictions": PROBS}, "found: labels, predictions"),
        ({"probs": PROBS, "names": ["a"]}, "1 entries for 2 members"),
    ],
)
def test_wrong_arrays(arrays, cause):
    assert cause in refusal({"labels": LABELS} | arrays)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delta": 0.95}, "For 95% confidence use 0.05"),
        ({"delta": np.nan}, "--delta"),
        ({"tolerance": -1}, "--tolerance"),
        ({"floor": 0.5}, "--floor"),
        ({"target_range": (0, 1)}, "this is classification"),
        ({"weights": [1, 2, 3]}, "3 numbers for 2 members"),
        ({"weights": [1, -1]}, "non-negative"),
        ({"kind": "scores"}, "--kind"),
        ({"split": "dev"}, "--split"),
        ({"validation": {"probs": PROBS[:1], "labels": LABELS}}, "1 members"),
    ],
)
def test_wrong_options(options, cause):
    assert cause in refusal(PROBS, labels=LABELS, **options)


@pytest.mark.parametrize("name", ["p.npz", "p.npy", "p.parquet"])
@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.99])
def test_truncated_files(tmp_path, name, share):
    np.savez(tmp_path / "p.npz", probs=PROBS, labels=LABELS)
    np.save(tmp_path / "p.npy", PROBS)
    store(tmp_path / "p.parquet", PROBS, LABELS)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    message = refusal(path, labels=LABELS if name == "p.npy" else None)
    assert name in message and ("truncated" in message or "empty" in message)


def test_pickles_are_never_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    np.savez(tmp_path / "p.npz", probs=np.array([Marker()]), labels=LABELS)
    np.save(tmp_path / "p.npy", np.array([Marker()]))
    (tmp_path / "q.npy").write_bytes(pickle.dumps(Marker()))
    for name in ("p.npz", "p.npy", "q.npy"):
        assert "pickled" in refusal(tmp_path / name, labels=LABELS)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("a,b\n0.5,0.5\n0.1,0.9\n0.3", "line 4: 1 cell where the table has 2"),
        ("a,b\n0.5,0.5\n0.1,0.9\n", "has 2 rows"),
        (
            "a,b\n0.5,0.5\nn/a,0.9\n0.3,0.7\n",
            "line 3: column 'a' holds 'n/a', which is a missing value",
        ),
        (
            "#DIV/0!,0.5\n0.1,0.9\n0.3,0.7\n",
            "line 1: column '0' holds '#DIV/0!', which is not a number",
        ),
        ("p\n0,51\n0,12\n0,33\n", "decimal comma"),
        ("id\n1\n2\n3\n", "only the index column"),
        ("id,p\n1,\n2,\n3,\n", "line 2: column 'p' holds '', which is a missing value"),
        ("id,p\n3,0.5\n2,0.1\n1,0.3\n", "another order"),
        ("label,p\n1,0.5\n1,0.1\n0,0.3\n", "differ from those in"),
        ("p\n-2.5\n1.5\n0.3\n", "Say which with --kind"),
    ],
)
def test_wrong_csv_files(tmp_path, text, cause):
    (tmp_path / "member.csv").write_text(text)
    (tmp_path / "labels.csv").write_text("id,label\n1,0\n2,1\n3,1\n")
    assert cause in refusal(tmp_path)


def test_formatted_numbers_are_not_mistaken_for_classes():
    prices = np.char.add("$", TRUTH[:, 0].astype(str))
    assert "not plain numbers" in refusal(np.stack([prices, prices]), labels=prices)


def test_missing_things(tmp_path):
    assert "no file or folder" in refusal(tmp_path / "absent")
    assert "not a run folder" in refusal(tmp_path)
    assert "no run folder" in refusal(tmp_path.as_uri())
    assert "needs labels" in refusal(PROBS)
    np.save(tmp_path / "member.npy", PROBS[0])
    assert "--labels" in refusal(tmp_path)
    assert "Use --split validation" in refusal(run_folder(tmp_path / "run", counts=(50, 50, 0)))
