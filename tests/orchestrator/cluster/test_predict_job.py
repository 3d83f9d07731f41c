"""`predict` as a job on two real Ray nodes, from an uploaded run to an S3 server."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import ensemblage

pytestmark = pytest.mark.xdist_group("cluster")


def test_a_job_predicts_from_the_store_to_the_store_in_order(two_nodes, project, s3):
    # In this process, the model's helper module may have been imported from another test's folder.
    assert project.train().returncode == 0
    rows = pd.read_csv(project.folder / "data" / "table.csv").assign(id=range(160))
    store, root = fs.FileSystem.from_uri(s3("results/scoring"))
    for name, shard in (("a", rows[:60]), ("b", rows[60:])):
        shard.to_parquet(f"{root}/new/{name}.parquet", filesystem=store, index=False)
    words = "predict", "run", s3("results/scoring/new"), "--out", s3("results/scoring/out")
    words += "--workers", 2, "--keep", "id", "--keep", "kind"

    result = project.run("submit", "--address", two_nodes.url, "--", *words)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "Wrote 160 predictions" in result.stdout
    assert "s3cret" not in result.stdout + result.stderr
    table = pq.read_table(f"{root}/out", filesystem=store).to_pandas()
    expected = ensemblage.predict(project.folder / "run", rows)
    assert table[["id", "kind"]].equals(rows[["id", "kind"]])
    np.testing.assert_allclose(table["probability_oak"], expected["probability_oak"], atol=1e-6)
    ensemblage.predict(project.folder / "run", rows, out=s3("results/scoring/one.csv"))
    assert len(pd.read_csv(store.open_input_stream(f"{root}/one.csv"))) == 160
