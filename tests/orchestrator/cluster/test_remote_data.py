"""data.source in an object store."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pyarrow import fs

import ensemblage
from members.data.loading import load_data
from members.data.settings import DataSettings

CONFIG = {"tracking.uri": "none", "cluster.workers": 0, "train.epochs": 1, "ensemble.size": 2}


def upload(path, uri):
    store, place = fs.FileSystem.from_uri(uri)
    fs.copy_files(str(path), place, fs.LocalFileSystem(), store)
    return uri


def test_a_table_trains_predicts_and_resumes_and_its_password_is_kept_nowhere(
    s3, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"x": np.sin(np.arange(40)), "y": np.arange(40) % 2})
    frame.to_csv("t.csv.gz", index=False)
    uri = upload(tmp_path / "t.csv.gz", s3("results/data/t.csv.gz"))
    config = CONFIG | {"data.source": uri, "data.target": "y"}
    run = ensemblage.train(config, quiet=True)
    pd.testing.assert_frame_equal(ensemblage.predict(run, uri), ensemblage.predict(run, frame))
    ensemblage.train(config, out=run.folder, resume=True, quiet=True)
    for file in tmp_path.rglob("*"):
        assert "s3cret" not in str(file) and (file.is_dir() or b"s3cret" not in file.read_bytes())
    with pytest.raises(ValueError, match="nothing at s3://key@results/absent"):
        ensemblage.train(config | {"data.source": s3("results/absent")})


def test_a_table_is_encoded_where_it_lies_and_the_cache_keeps_no_password(s3, tmp_path):
    frame = pd.DataFrame({"x": np.sin(np.arange(40)), "y": np.arange(40) % 2})
    frame.to_parquet(tmp_path / "t.parquet")
    uri = upload(tmp_path / "t.parquet", s3("results/large/t.parquet"))
    settings = DataSettings(source=uri, target="y", memory_gb=0, cache=tmp_path / "cache")

    first, again = load_data(settings), load_data(settings)

    assert first.fingerprint == load_data(settings, frame).fingerprint
    assert any("encoded earlier" in note for note in again.notes)
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.glob("cache/stores/*/*"))


def test_a_folder_of_images_may_be_read_batch_by_batch(s3, tmp_path):
    for index in range(12):
        (tmp_path / "set" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(tmp_path / "set" / str(index % 2) / f"{index}.png")
    source = {"data.source": upload(tmp_path / "set", s3("results/set")), "data.memory_gb": 0}
    run = ensemblage.train(CONFIG | source, out=tmp_path / "run", quiet=True)
    assert ensemblage.load(run).names == ["0", "1"]
