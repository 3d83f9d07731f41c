"""Gives a trial the user's model files as they were when the sweep began, on any node."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from members import references
from orchestrator.config.schema import Config


@dataclass
class CodeSnapshot:
    working_folder: str = field(default_factory=os.getcwd)
    folders: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    unfiled: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Models that a notebook or script defined, by name."""
    packed: set[tuple[str, str | None]] = field(default_factory=set)

    def pack(self, config: Config) -> bool:
        """Adds the models of a resolved config, and tells whether any of them is new."""
        new = {(kind.model, kind.weights) for kind in config.ensemble.kinds()} - self.packed
        for model, weights in new:
            place, _, name = model.rpartition(":")
            if references.is_reference(model):
                factory = references.resolve(model)
                self.unfiled |= {name: factory} if place == references.LOCAL else {}
            paths = [str(module.__file__) for module in references.user_modules()]
            for path in {*paths, *filter(None, [weights])} - self.files.keys():
                self.files[path] = Path(path).read_bytes()
        self.packed |= new
        self.folders = references.user_folders()
        return bool(new)


class CodeCache:
    """Where a trial's process keeps copies of files that its node lacks, or that have changed."""

    def __init__(self) -> None:
        self._copies = tempfile.TemporaryDirectory(prefix="ensemblage-")

    def unpack(self, luggage: CodeSnapshot, config: Config) -> Config:
        """Makes the config's models findable from this process."""
        in_place = all(_holds(Path(path), content) for path, content in luggage.files.items())
        root = "" if in_place else self._copies.name
        if root:
            for path, content in luggage.files.items():
                Path(root + path).parent.mkdir(parents=True, exist_ok=True)
                Path(root + path).write_bytes(content)
            Path(root + luggage.working_folder).mkdir(parents=True, exist_ok=True)
        if os.path.isdir(root + luggage.working_folder):
            os.chdir(root + luggage.working_folder)
        for folder in luggage.folders:
            references.search_in(root + folder)
        for name, factory in luggage.unfiled.items():
            references.register(factory, name)
        config = config.model_copy(deep=True)
        for kind in config.model_sections():
            if kind.model.rpartition(":")[0].endswith(".py"):
                kind.model = root + kind.model
            kind.weights = kind.weights and root + kind.weights
        return config

    def close(self) -> None:
        self._copies.cleanup()


def _holds(file: Path, content: bytes) -> bool:
    try:
        return file.read_bytes() == content
    except OSError:
        return False
