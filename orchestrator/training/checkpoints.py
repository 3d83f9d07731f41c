"""Checkpoints: a file per member, made valid by a manifest of their hashes, written last.

`checkpoints/step-000001200/` is the state after 1,200 steps. It is written under a hidden name,
flushed to disk and renamed; only then are all but the newest `checkpoint.keep` deleted. One that
fails its hashes is passed over, and its manifest renamed to `manifest.json.damaged`. Batch order,
augmentation, dropout and the learning rate follow from the seed and the step, and are not stored.

Files:
    member-N.safetensors: `model/NAME` is the `state_dict`. `optimizer/SLOT/NAME` is the optimiser's
        state, and in the slot `average` a `tabular` member's averaged weights. `best/NAME` is the
        best weights so far, under `train.patience`.
    manifest.json: `format` is 1. `members` has each file's SHA-256. `standing` has the `step`, the
        `history`, the unfinished epoch's sums in `tally`, `best_epoch` and `seconds`. `sha256` is
        of those two keys, as JSON with sorted keys.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from analysis.io.atomic import atomic_write
from analysis.io.run_folder import MANIFEST_FILE
from orchestrator.errors import ConfigError
from orchestrator.training.state import TrainState

FORMAT = 1


class _ChangedError(ValueError):
    pass


def save_checkpoint(root: Path, state: TrainState, members: Iterable[bytes]) -> Path:
    partial = root / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        hashes = []
        for index, packed in enumerate(members):
            atomic_write(_member_file(partial, index), packed)
            hashes.append(hashlib.sha256(packed).hexdigest())
        content = {"members": hashes, "standing": state.to_json()}
        manifest = {"format": FORMAT, "sha256": _digest(content), **content}
        atomic_write(partial / MANIFEST_FILE, json.dumps(manifest).encode())
        final = root / f"step-{state.step:09d}"
        shutil.rmtree(final, ignore_errors=True)
        _sync(partial)
        partial.rename(final)
        _sync(root)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


def prune_checkpoints(newest: Path, keep: int, spared: Iterable[Path] = ()) -> list[Path]:
    """Deletes all but the last `keep` up to `newest`, which it returns, and those to be spared."""
    # Any checkpoint later than this one was passed over as damaged.
    found = _newest_first(newest.parent)
    kept = [f for f in found if (f / MANIFEST_FILE).exists() and f.name <= newest.name][:keep]
    for folder in set(found) - {*kept, *spared}:
        (folder / MANIFEST_FILE).unlink(missing_ok=True)
        shutil.rmtree(folder)
    return kept


def load_checkpoint(
    root: Path, warn: Callable[[str], None]
) -> tuple[TrainState, Iterator[bytes]] | None:
    """The newest whole checkpoint, with each member's state read as it is needed."""
    folders = _newest_first(root)
    for position, folder in enumerate(folders, start=1):
        try:
            state, files = _verify(folder)
        except ConfigError:
            raise
        except PermissionError as error:
            raise ConfigError(f"{error.filename} cannot be read: {error.strerror}.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            instead = "the one before" if position < len(folders) else "the start"
            cause = _describe(error)
            warn(f"Checkpoint {folder.name} is damaged: {cause}. Going back to {instead}.")
            # Set aside, so that it does not take a whole one's place among those kept.
            with suppress(OSError):
                (folder / MANIFEST_FILE).rename(folder / f"{MANIFEST_FILE}.damaged")
        else:
            return state, map(Path.read_bytes, files)
    return None


def _verify(folder: Path) -> tuple[TrainState, list[Path]]:
    manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
    if manifest["format"] > FORMAT:
        raise ConfigError(f"{folder} was written by a newer Ensemblage. Upgrade to resume it.")
    if _digest({key: manifest[key] for key in ("members", "standing")}) != manifest["sha256"]:
        raise _ChangedError(MANIFEST_FILE)
    files = [_member_file(folder, index) for index in range(len(manifest["members"]))]
    for file, expected in zip(files, manifest["members"], strict=True):
        with file.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != expected:
                raise _ChangedError(file.name)
    return TrainState.from_json(manifest["standing"]), files


def _describe(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{Path(error.filename or 'a file').name} cannot be read ({error.strerror})"
    return f"{error if isinstance(error, _ChangedError) else MANIFEST_FILE} has changed"


def _sync(folder: Path) -> None:
    """Makes its entries outlast a power cut, before older checkpoints are deleted."""
    with suppress(OSError):  # Some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _member_file(folder: Path, index: int) -> Path:
    return folder / f"member-{index}.safetensors"


def _newest_first(root: Path) -> list[Path]:
    return sorted(root.glob("step-" + "[0-9]" * 9), reverse=True)
