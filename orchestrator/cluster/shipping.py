"""Sends objects that hold the user's own code to machines that lack its files."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from members import references
from orchestrator.cluster.session import return_home
from orchestrator.errors import ConfigError


@dataclass(frozen=True)
class SharedRef:
    """An object in Ray's store, whose arrays all processes of a node share."""

    reference: Any
    folders: list[str]
    working_folder: str = "."

    def open(self) -> Any:
        return_home()
        # Where the user's code may open files by relative paths, if this node has it.
        with suppress(OSError):
            os.chdir(self.working_folder)
        for folder in self.folders:
            references.search_in(folder)
        return ray.get(self.reference)


def ship(content: object) -> SharedRef:
    modules = references.user_modules()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return SharedRef(ray.put(content), references.user_folders(), os.getcwd())
    except TypeError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ConfigError(
            f"The data or model cannot be sent to Ray workers: {cause}. Open files and "
            "connections on first use instead, or set cluster.workers=0."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
