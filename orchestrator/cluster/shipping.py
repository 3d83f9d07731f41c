"""Sends the user's code, and objects that hold it, to processes on nodes that lack its files."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import ray
from ray import cloudpickle

from analysis.io.atomic import atomic_write
from members import references
from members.data.store import pickled_stores
from orchestrator.cluster.session import restore_home, started_here
from orchestrator.cluster.store_copies import ShippedStores
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True)
class SharedRef(Generic[T]):
    """An object in Ray's store. Unlike a bare ObjectRef, Ray does not fetch it when passed."""

    reference: Any
    stores: ShippedStores | None = None
    """What it maps from disk, where the cluster may have other nodes."""

    def fetch(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        """The part of `get` that may take long."""
        restore_home()
        if self.stores is not None:
            self.stores.fetch(heartbeat)

    def get(self) -> T:
        self.fetch()
        return ray.get(self.reference)


def ship(content: T) -> SharedRef[T]:
    """Puts the object in Ray's store, with the user's classes and functions pickled by value."""
    modules = references.user_modules()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        with pickled_stores() as stores:
            reference = ray.put(content)
    except TypeError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ConfigError(
            f"The data or model cannot be sent to Ray workers: {cause}. Open files and "
            "connections on first use instead, or set cluster.workers=0."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    if not stores or started_here():
        return SharedRef(reference)
    return SharedRef(reference, ShippedStores(list(stores.values())))


class CodeSnapshot:
    """Where this process finds the user's code, and the files of the configs that were added."""

    def __init__(self) -> None:
        self._working_folder, self._folders = os.getcwd(), references.user_folders()
        self._files: dict[Path, bytes] = {}
        self._factories: dict[str, Callable[..., Any]] = {}
        self._added: set[tuple[str, str | None]] = set()

    def add(self, config: Config) -> bool:
        """Adds the functions and weights of a resolved config, and tells whether any is new."""
        new = {(kind.model, kind.weights) for kind in config.ensemble.kinds()}
        new |= {(kind.factory, None) for kind in config.ensemble.kinds() if kind.factory}
        new |= {(function, None) for function in config.objective.own_functions().values()}
        new -= self._added
        for model, weights in new:
            if reference := references.parse(model):
                factory = references.resolve(model)
                if reference.place == references.LOCAL:
                    self._factories[reference.name] = factory
            if weights and Path(weights) not in self._files:
                self._files[Path(weights)] = Path(weights).read_bytes()
            self._files = references.user_files() | self._files
        self._added |= new
        self._folders = references.user_folders()
        return bool(new)

    def activate(self, root: str = "") -> None:
        """Lets this process import, and open relative paths, as the one that took the snapshot."""
        with suppress(OSError):  # This node may lack the folder.
            os.chdir(root + self._working_folder)
        for folder in self._folders:
            references.search_in(root + folder)
        for name, factory in self._factories.items():
            references.register(factory, name)

    def restore(self, config: Config, scratch: Path) -> Config:
        """Activates the snapshot, and returns the config with the paths that hold its files here.

        If this node lacks a file, or it has changed, all are written under `scratch`.
        """
        if all(_holds(file, content) for file, content in self._files.items()):
            self.activate()
            return config
        for file, content in self._files.items():
            atomic_write(Path(f"{scratch}{file}"), content)
        os.makedirs(f"{scratch}{self._working_folder}", exist_ok=True)
        self.activate(str(scratch))
        config = config.model_copy(deep=True)
        for key, function in config.objective.own_functions().items():
            moved = references.relocated(function, lambda file: f"{scratch}{file}")
            setattr(config.objective, key, moved)
        for kind in config.model_sections():
            kind.model = references.relocated(kind.model, lambda file: f"{scratch}{file}")
            kind.backbone = kind.backbone and references.relocated(
                kind.backbone, lambda file: f"{scratch}{file}"
            )
            kind.weights = kind.weights and f"{scratch}{kind.weights}"
        return config


def _holds(file: Path, content: bytes) -> bool:
    try:
        return file.read_bytes() == content
    except OSError:
        return False
