"""Run folders at a URI such as s3://bucket/run, read through PyArrow's file systems."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from analysis.io.errors import InputError
from analysis.io.redaction import redact
from analysis.predictions import SPLITS
from analysis.sources.source import SIDE_FILES
from analysis.sweep.stored import TRIAL_NAME, is_sweep

_FILES = (*SIDE_FILES, *(f"predictions/{split}.parquet" for split in SPLITS))


def download_run(uri: str, scratch: Path) -> Path:
    """Copies what an analysis reads into a new folder under `scratch`, and returns that."""
    from pyarrow import ArrowException, fs

    try:
        name = Path(urlsplit(uri).path).name.strip(".") or "run"
        store, root = fs.FileSystem.from_uri(uri)
        present = _copy_run(store, root.rstrip("/"), scratch / name)
        if is_sweep(scratch / name):
            for trial in store.get_file_info(fs.FileSelector(f"{root.rstrip('/')}/trials", True)):
                if TRIAL_NAME.fullmatch(trial.base_name):
                    _copy_run(store, trial.path, scratch / name / "trials" / trial.base_name)
    except (ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(redact(f"Cannot read {uri}: {cause}")) from error
    if not present:
        raise InputError(redact(f"There is no run folder at {uri}."))
    return scratch / name


def _copy_run(store: Any, root: str, folder: Path) -> bool:
    """Tells whether there was anything to copy."""
    from pyarrow import fs

    (folder / "predictions").mkdir(parents=True)
    found = store.get_file_info([f"{root}/{file}" for file in _FILES])
    present = {file: info for file, info in zip(_FILES, found, strict=True) if info.is_file}
    for file, info in present.items():
        fs.copy_files(info.path, str(folder / file), store, fs.LocalFileSystem())
    return bool(present)
