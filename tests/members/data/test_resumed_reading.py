"""A run that a release began goes on with that release's rows, where today's would differ."""

import numpy as np
import pandas as pd
import pytest

from members.data.loading import load_data
from members.data.settings import DataSettings

COUNT = np.arange(40)
FRAME = pd.DataFrame({"kind": np.resize(["rent", "car"], 40), "a": COUNT * 3, "y": COUNT / 4})


def text(content):
    def write(folder):
        (folder / "t.csv").write_text(content)
        return folder / "t.csv"

    return write


def partitions(folder):
    for name, rows in (("env=dev", FRAME[:8]), ("env=train", FRAME[8:30]), ("_train", FRAME[30:])):
        (folder / name).mkdir()
        rows.to_parquet(folder / name / "part.parquet", index=False)
    return folder


CSV = FRAME.to_csv(index=False, lineterminator="\n")
WRITERS = {
    "sums": text(CSV + "All,2340,195\n"),
    "a record called sum": text(CSV + "sum,7,0.8\n"),
    "partitions": partitions,
    "a padded remark": text(CSV.replace("\ncar,27,", "\n# checked,,\ncar,27,")),
    "dates and masks": text(
        FRAME.assign(
            kind=[f"{n % 15 * 31 + 21:03}xx" for n in COUNT],
            a=pd.date_range("2024-01-01", periods=40, freq="31h").strftime("%d/%m/%Y %H:%M"),
        ).to_csv(index=False)
    ),
    "padded amounts": text(FRAME.assign(y=[f"{n / 4:05.2f}" for n in COUNT]).to_csv(index=False)),
}


@pytest.mark.parametrize(
    ("table", "rows", "fingerprint"),
    [
        # By 5b2c1d0.
        ("sums", 41, "aec6a9cfba303c233b5e3bf2709395b88b02cb0872a933ec00c710e0f89914a4"),
        (
            "a record called sum",
            40,
            "4774bd5e6d870351686451f11ca63a337f34fc03c99628f57af0923c405fe251",
        ),
        ("partitions", 40, "c0ee65e19e9c35213384a97ce876b30508255d66547883199d988fa6f2d73db2"),
        ("dates and masks", 40, "8b232af27b73298cda71cc4a77bb810c0777d520430dd4e1661712aa8bbb38c0"),
        # By 12750eb.
        ("partitions", 30, "ffbb40f300fa4c5cb1f90497abca270f8da29ce21635d1b8bf241f3899187b20"),
        ("a padded remark", 40, "4774bd5e6d870351686451f11ca63a337f34fc03c99628f57af0923c405fe251"),
        ("dates and masks", 40, "a1d96bae1e3788a122626c32d7e351aead40a32fd9308ad93cebc33a97eb476d"),
        ("padded amounts", 40, "4774bd5e6d870351686451f11ca63a337f34fc03c99628f57af0923c405fe251"),
    ],
)
def test_it_has_the_rows_and_features_that_it_began_with(tmp_path, table, rows, fingerprint):
    settings = DataSettings(source=WRITERS[table](tmp_path), target="y")
    data = load_data(settings, resumes=fingerprint)
    assert (sum(map(len, data.splits.values())), data.fingerprint) == (rows, fingerprint)
