"""Gives a trial the user's model files as they were when the sweep began, on any node."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from members import references
from orchestrator.config import Config


@dataclass
class Luggage:
    working_folder: str = field(default_factory=os.getcwd)
    folders: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    objects: dict[str, object] = field(default_factory=dict)

    def pack(self, config: Config) -> bool:
        """Adds what a resolved config needs, and tells whether any of it is new."""
        before = len(self.files), len(self.objects)
        kinds = config.ensemble.kinds()
        paths = [str(module.__file__) for module in references.user_modules()]
        for path in paths + [kind.weights for kind in kinds if kind.weights]:
            if path not in self.files:
                self.files[path] = Path(path).read_bytes()
        for kind in kinds:
            if kind.model.startswith(f"{references.LOCAL}:"):
                self.objects[kind.model] = references.resolve(kind.model)
        self.folders = references.user_folders()
        return before != (len(self.files), len(self.objects))


class Locker:
    """Where a trial's process keeps copies of files that its node lacks, or that have changed."""

    def __init__(self) -> None:
        self._copies = tempfile.TemporaryDirectory(prefix="ensemblage-")

    def unpack(self, luggage: Luggage, config: Config) -> Config:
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
        for reference, function in luggage.objects.items():
            assert callable(function)
            references.register(function, reference.rpartition(":")[2])
        config = config.model_copy(deep=True)
        for kind in config.ensemble.members or [config.ensemble]:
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
