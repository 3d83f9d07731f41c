"""Finds the user's files that a job needs: what its config names, and what that code imports.

Unlike a CodeSnapshot, it reads the code without running it: the client may lack its dependencies.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from analysis.io.mlflow_store import in_mlflow
from members import references
from members.data.settings import local_path
from members.specs import TREE_LIBRARIES, is_library_backbone
from orchestrator.errors import ConfigError

_PATH_KEYS = ("source", "validation", "test", "unlabelled", "weights", "backbone", "start_from")
_BACKBONE_FILES = (
    "backbone_args.weights",
    "backbone_args.checkpoint_path",
    "backbone_args.pretrained_cfg_overlay.file",
)
_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_CODE_KEYS = ("model", "loss", "measure")


class UserFiles:
    """Code is always uploaded. Other files are if their path is relative."""

    def __init__(self) -> None:
        self.files: dict[Path, Path] = {}
        """Each file's content, by the absolute path at which the job will look for it."""
        self._followed: set[Path] = set()

    def take_from(self, node: Any, key: str = "") -> Any:
        """Adds what a config names, sweep space included, and returns it as the job reads it."""
        if isinstance(node, dict):
            return {k: self.take_from(v, f"{key}.{k}".lstrip(".")) for k, v in node.items()}
        if isinstance(node, list):
            return [self.take_from(item, key) for item in node]
        name = key.rpartition(".")[2]
        if key.endswith("_args") or "_args." in key:
            if key.endswith(_BACKBONE_FILES) and isinstance(node, str):
                self._take_weights(Path(node).expanduser(), key)
            return node
        if name == "trees" and isinstance(node, str) and node not in TREE_LIBRARIES:
            if not Path(node).expanduser().is_absolute():
                self.add(Path(node), key)
            return node
        if (name, node) == ("unlabelled", "shuffled"):
            return node
        if not isinstance(node, str) or name not in _CODE_KEYS + _PATH_KEYS or in_mlflow(node):
            return node
        if name == "backbone" and is_library_backbone(node):
            folder = Path(node.removeprefix("hf:").removeprefix("timm:local-dir:"))
            if folder.is_dir() and not folder.is_absolute():
                self.add(folder, key)
            return node
        if reference := references.parse(node):
            if reference.file is None:
                self._take_module(reference.place, [Path.cwd()])
            return references.relocated(node, lambda file: self._take_script(file, key))
        path = None if name in _CODE_KEYS or "://" in node else local_path(node)
        if path is not None and not path.is_absolute():
            self.add(path, key)
        return node

    def add(self, path: Path, asked_by: str) -> None:
        if not path.exists():
            raise ConfigError(
                f"{asked_by}: {path} does not exist here. A relative path is uploaded; an absolute "
                "one is read on the cluster."
            )
        self.files |= {Path(os.path.abspath(file)): file for file in files_in(path)}

    def _take_weights(self, path: Path, key: str) -> None:
        is_name = not path.exists() and path.suffix not in _WEIGHTS_SUFFIXES  # As IMAGENET1K_V1.
        if not is_name and not path.is_absolute():
            self.add(path, key)

    def _take_script(self, file: Path, key: str) -> Path | str:
        if file.is_absolute() and not file.exists():
            return file
        self.add(file, key)
        self._follow(file.resolve(), [file.resolve().parent, Path.cwd()])
        return os.path.relpath(file.resolve())

    def _follow(self, file: Path, folders: list[Path], at: Path | None = None) -> None:
        if file in self._followed:
            return
        self._followed.add(file)
        self.files[at or file] = file
        for module in references.imports_of(file):
            self._take_module(module, folders)

    def _take_module(self, module: str, folders: list[Path]) -> None:
        """A package is uploaded with all of its Python files."""
        top = module.partition(".")[0]
        if top in references.OUR_PACKAGES or top in sys.stdlib_module_names:
            return
        nearby = [folder / name for folder in folders for name in (top, f"{top}.py")]
        found = [(path, path.parent) for path in nearby if path.exists()]
        # What this machine finds through an editable install, the job finds in its working folder.
        for path, folder in found or [(path, Path.cwd()) for path in _editable(top)]:
            for file in files_in(path):
                if file.suffix == ".py":
                    self._follow(file, folders, at=folder / file.relative_to(path.parent))


def files_in(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The file itself, or a folder's files, through links and without the hidden ones."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.name != "__pycache__":
                yield from files_in(entry, (*above, path.resolve()))


def _editable(top: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or [spec.origin or ""]
    paths = [Path(place) for place in places if os.path.isabs(place)]
    return [path for path in paths if not references.is_installed(path)]
