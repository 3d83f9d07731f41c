"""The data sets that have a name. Those that scikit-learn does not bundle are downloaded once."""

import contextlib
import http.client
import io
import socket
import sys
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from analysis.io.atomic import atomic_write
from analysis.io.delimited import ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.formats import read_table
from analysis.io.table import Table, from_columns
from members.data.images.sources import ImagePixels
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings

WINE_URL = "https://archive.ics.uci.edu/static/public/186/wine+quality.zip"
_WINE_FILE = "winequality-white.csv"
_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "fashion_mnist": "FashionMNIST",
    "mnist": "MNIST",
}
_TIMEOUT = 30
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cifar10": {"augment": ["crop", "flip"]},
    "cifar100": {"augment": ["crop", "flip"]},
    "diabetes": {"target": "target", "task": "regression"},
    "digits": {"target": "target", "task": "classification"},
    "wine_quality": {"target": "quality", "task": "regression"},
}


def with_defaults(settings: DataSettings) -> DataSettings:
    """Fills in what a built-in source knows about itself."""
    defaults = dict(_DEFAULTS.get(settings.source, {}))
    if settings.target not in (None, defaults.get("target")):
        defaults.pop("task", None)
    unset = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    return settings.model_copy(update=unset)


def read_built_in(
    name: str, settings: DataSettings, options: ReadOptions, diagnostics: Diagnostics
) -> Table | dict[str, RawSplit]:
    if name in _TORCHVISION:
        return _read_torchvision(name, settings.cache_folder())
    if name == "wine_quality":
        return read_table(_fetch_wine(settings.cache_folder()), options, diagnostics)
    from sklearn import datasets

    bunch = datasets.load_digits() if name == "digits" else datasets.load_diabetes(scaled=False)
    return from_columns(name, [*bunch.feature_names, "target"], [*bunch.data.T, bunch.target])


def _read_torchvision(name: str, cache: Path) -> dict[str, RawSplit]:
    import torchvision

    kind = getattr(torchvision.datasets, _TORCHVISION[name])

    def read(download: bool) -> dict[str, Any]:
        return {
            split: kind(str(cache), train=split == "train", download=download)
            for split in ("train", "test")
        }

    try:
        found = read(download=False)
    except (RuntimeError, OSError, ValueError, TypeError, AssertionError):
        if hasattr(kind, "mirrors"):
            files = ", ".join(file for file, _ in kind.resources)
            remedy = f"Unpack {files} from {kind.mirrors[-1]} into {cache / kind.__name__ / 'raw'}"
        else:
            remedy = f"Put {kind.url} into {cache}"
        with _downloading(name, cache, remedy):
            found = read(download=True)
    return {
        split: RawSplit(
            ImagePixels(np.asarray(dataset.data)),
            from_columns(name, ["label"], [np.asarray(dataset.targets)]),
            classes=list(range(10)) if name == "mnist" else list(dataset.classes),
        )
        for split, dataset in found.items()
    }


def _fetch_wine(cache: Path) -> Path:
    file = cache / _WINE_FILE
    if not file.exists():
        with _downloading(
            "wine_quality", cache, f"Unpack {_WINE_FILE} from {WINE_URL} into {cache}"
        ):
            if not file.exists():  # Another process may have held the lock and fetched it.
                with urllib.request.urlopen(WINE_URL, timeout=_TIMEOUT) as response:
                    archive = zipfile.ZipFile(io.BytesIO(response.read()))
                atomic_write(file, archive.read(_WINE_FILE))
    return file


@contextlib.contextmanager
def _downloading(name: str, cache: Path, remedy: str) -> Iterator[None]:
    """One process at a time, with a timeout, and a failure that says where the files go."""
    from filelock import FileLock

    failures = (OSError, RuntimeError, ValueError, TypeError, KeyError, EOFError, AssertionError)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT)  # torchvision sets none of its own.
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock", timeout=3600), contextlib.redirect_stdout(sys.stderr):
            yield
    except (*failures, zipfile.BadZipFile, http.client.HTTPException) as error:
        cause = " ".join(str(error).split())[:200]
        local = f" For the folder {name} here, write ./{name}." if Path(name).is_dir() else ""
        raise InputError(f"Could not download {name} ({cause}). {remedy}.{local}") from None
    finally:
        socket.setdefaulttimeout(timeout)
