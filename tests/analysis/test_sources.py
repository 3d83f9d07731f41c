"""Every way of handing over the same predictions gives the same figures."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from analysis import analyze
from tests.analysis.synthetic import classifiers, regressors, run_folder, store

PROBS, LABELS = classifiers(3, 30)
VALUES, TRUTH = regressors(3, 30)
CLASSES = np.array(["cat", "dog", "émeu"])
NLL = -np.log(PROBS.mean(axis=0)[np.arange(30), LABELS]).mean()
VOTE_ERROR = np.mean(np.eye(3)[PROBS.argmax(axis=2)].sum(axis=0).argmax(axis=1) != LABELS)
MSE = np.mean((VALUES.mean(axis=0) - TRUTH) ** 2)


def loss_of(*source, **options):
    result = analyze(*source, **options)
    assert (result.size, result.examples, result.warnings) == (3, 30, [])
    return pytest.approx(result.losses[result.loss]["ensemble"])


def write_members(folder, texts, labels):
    for index, text in enumerate(texts):
        (folder / f"m{index}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    if labels is not None:
        (folder / "labels.csv").write_text(labels, encoding="utf-8")
    return folder


def column(values, header=None):
    return "\n".join(map(str, [header, *values] if header else values)) + "\n"


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"probs": PROBS, "labels": LABELS}, NLL),
        ({"probs": PROBS.astype(np.float32), "labels": LABELS[:, None].astype(float)}, NLL),
        ({"probs": PROBS, "labels": CLASSES[LABELS], "classes": CLASSES}, NLL),
        ({"logits": np.log(PROBS) + 1000, "labels": LABELS}, NLL),
        ({"log_probs": np.log(PROBS), "labels": LABELS.astype(np.uint8)}, NLL),
        ({"votes": PROBS.argmax(axis=2), "labels": LABELS}, VOTE_ERROR),
        ({"votes": CLASSES[PROBS.argmax(axis=2)], "labels": CLASSES[LABELS]}, VOTE_ERROR),
        ({"values": VALUES, "labels": TRUTH[:, 0]}, MSE),
        ({"values": VALUES[:, :, 0], "labels": TRUTH}, MSE),
        ({"values": VALUES * [1, 2], "labels": TRUTH * [1, 2]}, 2.5 * MSE),
    ],
)
def test_npz_files_and_dicts(tmp_path, arrays, expected):
    np.savez(tmp_path / "p.npz", **arrays)
    assert loss_of(tmp_path / "p.npz") == expected
    assert loss_of(arrays) == expected


@pytest.mark.parametrize(
    ("kind", "form"), [(None, np.copy), ("logits", logit), ("log_probs", np.log)]
)
def test_a_binary_problem_may_bring_one_column(kind, form):
    probs, labels = classifiers(3, 30, classes=2, skill=4)
    expected = -np.log(probs.mean(axis=0)[np.arange(30), labels]).mean()
    assert loss_of(form(probs[:, :, 1]), labels=labels == 1, kind=kind) == expected


def test_npy_files_in_a_folder_a_list_or_one_stack(tmp_path):
    for number, probs in zip((1, 2, 10), PROBS, strict=True):
        np.save(tmp_path / f"net{number}.npy", probs)
    np.save(tmp_path / "labels.npy", LABELS)
    assert analyze(tmp_path).members == ["net1", "net2", "net10"]
    assert loss_of(sorted(tmp_path.glob("*.npy")), labels=tmp_path / "labels.npy") == NLL
    np.save(tmp_path / "all.npy", PROBS)
    np.savez(tmp_path / "all.npz", probs=PROBS)
    (tmp_path / "y.csv").write_text(column(LABELS, "0"))
    for source in (tmp_path / "all.npy", tmp_path / "all.npz", list(PROBS)):
        assert loss_of(source, labels=str(tmp_path / "y.csv")) == NLL


CSV_FORMS = {
    "pandas defaults": lambda table: table.set_axis(range(3), axis=1).to_csv(),
    "numbered header": lambda table: table.set_axis(range(3), axis=1).to_csv(index=False),
    "no header": lambda table: table.to_csv(index=False, header=False),
    "numpy.savetxt": lambda table: "# p\n" + table.to_csv(index=False, header=False, sep=" "),
    "European Excel": lambda table: table.to_csv(sep=";", decimal=",").encode("cp1252"),
    "UTF-16 tabs": lambda table: table.to_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "title": lambda table: "\ufeffMy network\n\n" + table.to_csv(index=False) + "\n\n",
    "UTF-32": lambda table: table.to_csv().encode("utf-32"),
    "remarks": lambda table: "#run 1\n" + table.to_csv().replace("\n7,", "\n# checked\n7,"),
    "percentages": lambda table: (table * 100).map("{}%".format).to_csv(index=False),
    "JSON Lines": lambda table: table.to_json(orient="records", lines=True, double_precision=15),
    "id last": lambda table: table.assign(ID=range(100, 130)).to_csv(index=False),
    "labels beside": lambda table: table.assign(label=LABELS).to_csv(index=False),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_csv_files_as_tools_save_them(tmp_path, form):
    texts = [CSV_FORMS[form](pd.DataFrame(probs, columns=CLASSES)) for probs in PROBS]
    assert loss_of(write_members(tmp_path, texts, column(LABELS, "label"))) == NLL


def test_a_total_row_and_a_column_of_remarks_are_skipped_with_a_warning(tmp_path):
    tables = [pd.DataFrame(probs, columns=CLASSES) for probs in PROBS]
    tables[0] = pd.concat([tables[0], tables[0].sum().to_frame("Total").T])
    tables[1]["remark"] = "checked"
    result = analyze(write_members(tmp_path, [t.to_csv() for t in tables], column(LABELS)))
    total, remark = (warning["message"] for warning in result.warnings)
    assert "m0.csv: skipped line 32, 'Total" in total and "m1.csv: skipped 'remark'" in remark
    assert result.losses[result.loss]["ensemble"] == pytest.approx(NLL)


def test_columns_are_matched_by_name_and_labels_may_stand_beside_them(tmp_path):
    tables = [pd.DataFrame(p, columns=CLASSES).assign(y_true=CLASSES[LABELS]) for p in PROBS]
    tables[1] = tables[1].iloc[:, ::-1].rename(columns=str.upper)
    assert loss_of(write_members(tmp_path, [table.to_csv() for table in tables], None)) == NLL


def test_labels_are_found_in_a_wider_table(tmp_path):
    labels = pd.DataFrame({"file": "a.png", "label": LABELS}).to_csv()
    assert (
        loss_of(write_members(tmp_path, [pd.DataFrame(p).to_csv() for p in PROBS], labels)) == NLL
    )


def test_votes_as_words_with_a_title_and_other_accents(tmp_path):
    texts = [column(CLASSES[probs.argmax(axis=1)], "prediction") for probs in PROBS]
    texts[0] = "Export\n\n" + unicodedata.normalize("NFD", texts[0])
    assert loss_of(write_members(tmp_path, texts, column(CLASSES[LABELS], "label"))) == VOTE_ERROR


def test_regression_from_csv(tmp_path):
    texts = [pd.DataFrame({"id": range(30), "y": v[:, 0]}).to_csv(index=False) for v in VALUES]
    assert loss_of(write_members(tmp_path, texts, column(TRUTH[:, 0]))) == MSE


def test_parquet_and_a_run_folder_by_path_pathlike_or_uri(tmp_path):
    class Result:
        def __init__(self, location):
            self.location = location

        def __fspath__(self):
            return self.location

    assert loss_of(store(tmp_path / "p.parquet", PROBS, LABELS)) == NLL
    folder = run_folder(tmp_path / "my run")
    expected = analyze(folder).to_dict()
    assert (expected["name"], expected["decisions"]["fitted_on"]) == ("demo", "validation")
    for source in (Result(str(folder)), Result(folder.as_uri())):
        assert analyze(source).to_dict() == expected


def test_damaged_side_files_cost_only_a_warning(tmp_path):
    with (run_folder(tmp_path) / "history.jsonl").open("a") as history:
        history.write('{"epoch": 13, "tra')
    result = analyze(tmp_path)
    assert "history.jsonl is damaged" in result.warnings[0]["message"]
    assert json.loads(result.to_json())["certificates"]
