"""Run folders at a URI such as s3://bucket/run, as sources."""

from pathlib import Path

from analysis.io.errors import InputError
from analysis.io.remote_folder import RemoteFolder
from analysis.io.run_folder import ANALYSIS_INPUTS, BEST_DIR, TRIAL_NAME, TRIALS_DIR, is_sweep


def download_run(uri: str, scratch: Path) -> Path:
    """Copies what an analysis reads into a new folder under `scratch`, and returns that."""
    remote = RemoteFolder(uri)
    folder = scratch / (remote.name.strip(".") or "run")
    if not (names := remote.files(*ANALYSIS_INPUTS)):
        raise InputError(f"There is no run folder at {remote.uri}.")
    remote.download(names, folder)
    if is_sweep(folder):
        remote.download(filter(_is_trial_input, remote.files(TRIALS_DIR)), folder)
        remote.download(remote.files(*(f"{BEST_DIR}/{n}" for n in ANALYSIS_INPUTS)), folder)
    return folder


def _is_trial_input(name: str) -> bool:
    parts = name.split("/")
    return len(parts) > 2 and bool(TRIAL_NAME.fullmatch(parts[1])) and parts[2] in ANALYSIS_INPUTS
