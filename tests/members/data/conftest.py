import numpy as np
import pandas as pd
import pytest

from members.data.loading import load_data
from members.data.settings import MEMORY, DataSettings


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLAGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load(tmp_path):
    """Loads a name or path, the text or bytes of a file, or an object."""

    def load(source, **settings):
        if isinstance(source, bytes) or (isinstance(source, str) and "\n" in source):
            file = tmp_path / "table.csv"
            file.write_bytes(source if isinstance(source, bytes) else source.encode())
            source = file
        if isinstance(source, str | type(tmp_path)):
            return load_data(DataSettings(source=source, **settings))
        return load_data(DataSettings(source=MEMORY, **settings), source)

    return load


@pytest.fixture
def batch():
    """All the inputs of a split."""
    return lambda split, seed=None: split.inputs(np.arange(len(split)), seed)


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, 60),
            "income": rng.uniform(900, 90_000, 60).round(2),
            "city": rng.choice(["Köln", "São Paulo", "Oslo"], 60),
            "change": rng.normal(size=60).round(2),
            "bought": rng.choice(["no", "yes"], 60),
        }
    )
    frame.loc[[3, 17, 40], "change"] = np.nan
    return frame
