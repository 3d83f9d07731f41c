"""Every format gives the table that a clean CSV gives."""

import gzip
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest

from analysis.io import memory
from analysis.io.errors import InputError


def workbook(frame, file):
    with pd.ExcelWriter(file) as book:
        pd.DataFrame({"About": ["Our customers"]}).to_excel(book, sheet_name="notes", index=False)
        frame.to_excel(book, sheet_name="2024", index=False, startrow=2, startcol=1)


WRITERS = {
    "t.xlsx": workbook,
    "t.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "t.jsonl.gz": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "t.json": lambda frame, file: frame.to_json(file, orient="records", indent=1),
    "t.feather": pd.DataFrame.to_feather,
    "t.csv.bz2": lambda frame, file: frame.to_csv(file, index=False),
    "t.csv.xz": lambda frame, file: frame.to_csv(file, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_train_and_predict_alike(load, batch, people, tmp_path, name):
    WRITERS[name](people, tmp_path / name)
    clean = load(people, target="bought", validation=0, test=0)
    found = load(tmp_path / name, target="bought", validation=0, test=0)
    assert found.fingerprint == clean.fingerprint
    assert batch(clean.preprocessor.prepare(tmp_path / name).split).equal(
        batch(clean.splits["train"])
    )


def test_the_sheet_is_named_and_can_be_chosen(load, people, tmp_path):
    workbook(people, tmp_path / "t.xlsx")
    assert "largest sheet, '2024'" in load(tmp_path / "t.xlsx", target="bought").warnings[0]
    assert not load(tmp_path / "t.xlsx", target="bought", sheet=2024).warnings
    with pytest.raises(InputError, match="has no 'May', but 'notes', '2024'"):
        load(tmp_path / "t.xlsx", target="bought", sheet="May")


def test_polars_frames(load, people):
    frame, clean = pl.from_pandas(people), load(people, target="bought").fingerprint
    assert load(frame, target="bought").fingerprint == clean
    assert load((frame.drop("bought"), frame["bought"])).fingerprint == clean


def test_partitions_are_columns_and_working_folders_are_skipped(load, people, tmp_path):
    people["stage"] = np.resize(["dev", "test", "live"], 60)
    people.to_parquet(tmp_path / "t", partition_cols=["stage", "city"])
    people.to_parquet(tmp_path / "t" / "_temporary", partition_cols=["stage", "city"])
    data = load(tmp_path / "t", target="bought", validation=0, test=0)
    *_, stage, city = data.preprocessor.encoder.columns
    assert (len(data.splits["train"]), stage.categories) == (60, ["dev", "live", "test"])
    assert city.categories == ["Köln", "Oslo", "São Paulo"]


def test_a_partition_may_name_the_split(load, people, tmp_path):
    people.assign(split=["train"] * 50 + ["test"] * 10).to_parquet(
        tmp_path, partition_cols=["split"]
    )
    data = load(tmp_path, target="bought", validation=0)
    assert len(data.splits["test"]) == 10 and "split" not in data.preprocessor.encoder.layout


def test_delta_and_arff_are_refused_by_name(load, people, tmp_path):
    (tmp_path / "t" / "_delta_log").mkdir(parents=True)
    people.to_parquet(tmp_path / "t" / "part-0.parquet")
    with pytest.raises(InputError, match="is a Delta table"):
        load(tmp_path / "t", target="bought")
    with pytest.raises(InputError, match="is ARFF"):
        load("% Plants\n\n@RELATION plants\n@attribute a numeric\n@data\n1\n", target=0)


def test_an_archive_that_unpacks_to_too_much_is_never_held(load, tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress((b"0" * 1023 + b"\n") * 1024) * 4096)
    monkeypatch.setattr(memory, "machine_memory", lambda: 10**8)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"Reading t\.csv\.gz needs at least 0\.1 GB"):
            load(tmp_path / "t.csv.gz", target=0)
        assert tracemalloc.get_traced_memory()[1] < 80e6
    finally:
        tracemalloc.stop()


def test_a_fault_in_json_lines_names_its_line(load):
    with pytest.raises(InputError, match="line 4 column"):
        load('{"a": 1, "y": 2}\r\n\r\n{"a": 2, "y": 3}\r\n{"a": x}\r\n', target="y")
