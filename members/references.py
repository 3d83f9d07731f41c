"""Finds the user's own code from `package.module:name`, `file.py:name` or a live object."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from members.errors import InputError

LOCAL = "<local>"
OUR_PACKAGES = frozenset({"analysis", "ensemblage", "members", "orchestrator"})
_local_objects: dict[str, Callable[..., Any]] = {}
_folders: list[str] = []


def is_reference(text: str) -> bool:
    place, _, name = text.rpartition(":")
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    dotted = all(part.isidentifier() for part in place.split("."))
    return place == LOCAL or place.endswith(".py") or dotted


def absolute(reference: str) -> str:
    """The same reference, with a file's path made independent of the working folder."""
    place, _, name = reference.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else reference


def register(function: Callable[..., Any], name: str | None = None) -> str:
    """A reference, valid in this process, to a function or class such as a notebook defines."""
    name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
    _local_objects[name] = function
    return f"{LOCAL}:{name}"


def reference_to(function: Callable[..., Any]) -> str:
    """A reference that other processes can follow if there is one, else a registered one."""
    if hasattr(function, "state_dict") and not isinstance(function, type):
        raise InputError(
            "Pass the model's class, or a function that builds it, instead of a built model: "
            "each member needs weights of its own."
        )
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    name, file = getattr(function, "__name__", ""), getattr(module, "__file__", None)
    if module and file and module.__name__ != "__main__" and vars(module).get(name) is function:
        if _is_installed(Path(file)) or _imported_from(Path.cwd(), module.__name__, Path(file)):
            return f"{module.__name__}:{name}"
        if not module.__package__ and file.endswith(".py"):
            return f"{file}:{name}"
    return register(function)


def resolve(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    if place == LOCAL:
        if name not in _local_objects:
            raise InputError(
                f"'{name}' was defined in a notebook or script, so its code is not stored. "
                f"Pass it again, as in ensemblage.load(run, models=[{name}])."
            )
        return _local_objects[name]
    found: Any = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{place} defines no '{name}'.")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{reference} is a {type(found).__name__}, not a function or class.")
    return found


def user_folders() -> list[str]:
    """The folders that references were looked up in."""
    return list(_folders)


def user_modules() -> list[ModuleType]:
    """Imported modules that live in those folders, and which other machines may thus lack."""
    roots = [Path(folder) for folder in _folders]
    return [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in OUR_PACKAGES | {"__main__"}
        and isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and Path(file).is_absolute()
        and not _is_installed(Path(file))
        and any(_imported_from(root, name, Path(file)) for root in roots)
    ]


def imports_of(file: Path) -> Iterator[str]:
    """The modules that a file imports. Read, never run: this machine may lack them."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def folder_name(folder: Path) -> str:
    """A short name that tells folders apart without giving their path away."""
    return hashlib.sha256(bytes(folder)).hexdigest()[:8]


def search_in(folder: Path | str) -> None:
    # Appended, so that a user's analysis.py or members.py cannot shadow our packages.
    for paths in (_folders, sys.path):
        if str(folder) not in paths:
            paths.append(str(folder))
    importlib.invalidate_caches()


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts))


def _imported_from(root: Path, name: str, file: Path) -> bool:
    return file.parent == root or file.is_relative_to(root / name.partition(".")[0])


def _import_module(name: str) -> ModuleType:
    top = name.partition(".")[0]
    if top in OUR_PACKAGES and Path(f"{top}.py").exists():
        raise InputError(f"'{top}' is also an Ensemblage package. Write {top}.py:NAME instead.")
    search_in(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"No module '{name}' is installed or lies in the working folder."
        ) from None


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    # Named by content too: two files called model.py, or an edited one, must not mix.
    name = f"_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        search_in(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
