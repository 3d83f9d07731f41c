"""The run that `train --from` names: its records, and the settings that a new run inherits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from analysis.io.redaction import redact
from analysis.io.run_folder import BEST_DIR, CONFIG_FILE, is_sweep, read_record
from analysis.io.temporary import TemporaryFolder
from orchestrator.config.files import load_config
from orchestrator.config.schema import ObjectiveSettings
from orchestrator.errors import ConfigError
from orchestrator.storage.fetching import download_predictions, find_run, is_remote


@contextmanager
def records_of(source: str, tracking_uri: str | None) -> Iterator[Path]:
    """A folder with all of the run that an analysis reads. A sweep gives its winner."""
    with TemporaryFolder() as scratch:
        if is_remote(source):
            folder = download_predictions(source, scratch, tracking_uri)
            folder = folder / BEST_DIR if is_sweep(folder) else folder
        else:
            folder = find_run(source)
        if "trials" in read_record(folder) or not (folder / CONFIG_FILE).is_file():
            raise ConfigError(
                f"--from needs the folder or id of one run, or of a sweep for its winner, and "
                f"{redact(source)} is neither."
            )
        yield folder


def inherited_settings(source: str, tracking_uri: str | None) -> dict[str, Any]:
    """What the members are and how they train, but not where, or what they began from."""
    with records_of(source, tracking_uri) as folder:
        config = load_config(folder / CONFIG_FILE)
    unused = {"weights": True, "fuse": True}
    exclude: Any = {
        "ensemble": unused | {"members": {"__all__": unused}},
        "train": {"warmup_epochs"},
    }
    if config.ensemble.members:
        exclude["ensemble"]["size"] = True
    usual = ObjectiveSettings()
    if (config.objective.loss, config.objective.diversity) == (usual.loss, usual.diversity):
        exclude["objective"] = {"diversity"}  # Its default depends on the new run's loss.
    sections = {"seed", "data", "ensemble", "objective", "train"}
    return config.model_dump(include=sections, exclude=exclude)
