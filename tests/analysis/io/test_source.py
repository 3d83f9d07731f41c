"""A source gives the same rows whole and in chunks, wherever its blocks end."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from analysis.io import formats
from analysis.io.columnar import ColumnarSource
from analysis.io.delimited import ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.file import File


@pytest.fixture
def opened(tmp_path):
    def opened(content, said=None, **options):
        file = tmp_path / "t.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return formats.open_table(File(file), ReadOptions(**options), said or Diagnostics())

    return opened


def cells(table):
    return {name: column.to_pylist() for name, column in table.columns.items()}


NOTES = ["plain", 'a "word"', "two\nlines, and\n\nmore", "5 €", '"', "a,b"]
FRAME = pd.DataFrame({"n": np.arange(900), "x": np.arange(900) / 4, "note": np.resize(NOTES, 900)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("block", [1000, 1001, 4099])
def test_blocks_may_end_anywhere(opened, monkeypatch, block, encoding):
    monkeypatch.setattr(formats, "BLOCK_BYTES", block)
    text = FRAME.to_csv(index=False, lineterminator="\r\n")
    total = f"{FRAME.n.sum()},{FRAME.x.sum()},all\r\n"
    source = opened(f"Report\r\n\r\n{text}{total}".encode(encoding))
    whole = source.read()
    assert cells(whole) == FRAME.astype(str).to_dict("list")
    assert whole.lines[-1] == 3 + 900 + 150 * 3
    chunks = list(source.chunks(["note"], size=7))
    assert [note for chunk in chunks for note in cells(chunk)["note"]] == FRAME.note.tolist()
    assert [chunk.is_last for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].first_row + len(chunks[-1]) == 900


def test_a_late_letter_tells_the_encoding_and_a_late_value_keeps_its_column(opened, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 500)
    table = opened(("a,b,\n" + "1,2,\n" * 900 + "3,4,Köln\n").encode("cp1252")).read()
    assert (cells(table)["Unnamed: 2"][-1], table.encoding) == ("Köln", "cp1252")


@pytest.mark.parametrize(
    ("first", "second"),
    [('"poor\t0', '"kind\t0'), ('"poor\t0', 'kind"\t0'), ('"poor\t0', "kind\t0")],
)
def test_a_stray_quotation_mark_swallows_no_rows(opened, first, second):
    lines = ["text\tlabel", *["good meal\t1"] * 60]
    lines[10], lines[50] = first, second
    with pytest.raises(InputError, match="line 11: a quotation mark stays open"):
        opened("\n".join(lines), expected=["text"]).read()


@pytest.mark.parametrize("rest", ["", ","])
def test_texts_that_start_with_a_hash_are_records(opened, rest):
    texts = ["# first", "good meal", "# 1 in town", "## poor", "#tasty", "fine"]
    header = "text,label" if rest else "text"
    source = opened("\n".join([header, *(text + rest for text in texts)]), expected=["text"])
    assert cells(source.read())["text"] == texts


def test_a_remark_among_texts_is_skipped_with_a_warning(opened):
    said = Diagnostics()
    assert len(opened("x,y\n" + "a,1\n" * 20 + "# checked\nb,2\n", said).read()) == 21
    assert "start with #" in said.warnings[0]


def test_a_missing_value_in_the_only_column_is_a_record(opened):
    assert cells(opened('x\n1\n""\n\n2\n').read())["x"] == ["1", "", "2"]


def shards(folder, *columns):
    files = []
    for number, column in enumerate(columns):
        files.append(File(folder / f"{number}.parquet", fs.LocalFileSystem()))
        pq.write_table(pa.table({"x": column, "y": range(len(column))}), files[-1].path, 2)
    return ColumnarSource(files, "shards", folder)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (([1, 2], [0.5, None]), [1, 2, 0.5, None]),
        ((pa.array([1], pa.int8()), [2**40]), [1, 2**40]),
        (([None], ["a"], pa.array(["b"]).dictionary_encode()), [None, "a", "b"]),
        (([7], ["7b"]), ["7", "7b"]),
    ],
)
def test_shards_get_the_type_that_holds_them_all(tmp_path, columns, expected):
    assert cells(shards(tmp_path, *columns).read())["x"] == expected


def test_a_shard_whose_digits_would_be_lost_is_named(tmp_path):
    with pytest.raises(InputError, match=r"'x' is int64 in 0\.parquet"):
        shards(tmp_path, [2**60 + 1], [0.5]).read()


def test_parts_hold_the_rows_in_order(tmp_path):
    source = shards(tmp_path, [0, 1, 2], [3, 4])
    parts = pickle.loads(pickle.dumps(source.parts()))
    assert (source.rows, [part.rows for part in parts]) == (5, [2, 1, 2])
    assert [cells(part.read(["x"])) for part in parts] == [{"x": x} for x in ([0, 1], [2], [3, 4])]
    assert "row 5:" in parts[2].read().cell("x", 1)
    assert [batch.num_columns for batch in source.batches(["y"])] == [1, 1]


def test_timestamps_of_spark_reach_beyond_2262(tmp_path):
    moments = [datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1)]
    file = tmp_path / "t.parquet"
    old = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"ends": moments}), file, **old)
    assert cells(ColumnarSource([File(file)], "t").read())["ends"] == moments
