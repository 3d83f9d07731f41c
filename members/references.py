"""Finds the user's own code from `package.module:name`, `file.py:name` or a live object."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from analysis.io.errors import InputError

LOCAL = "<local>"
OUR_PACKAGES = frozenset({"analysis", "ensemblage", "members", "orchestrator"})
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_local_objects: dict[str, Callable[..., Any]] = {}
_folders: list[str] = []
_stored_folders: set[str] = set()


class Reference(NamedTuple):
    """`place:name`, where the place is a module, a Python file or LOCAL."""

    place: str
    name: str

    @property
    def file(self) -> Path | None:
        return Path(self.place).expanduser() if self.place.endswith(".py") else None


def parse(text: str) -> Reference | None:
    """None if the text is something else, such as a path or a built-in name."""
    place, _, name = text.rpartition(":")
    is_place = place == LOCAL or place.endswith(".py") or _is_dotted(place)
    return Reference(place, name) if is_place and _is_dotted(name) else None


def is_reference(text: str) -> bool:
    return parse(text) is not None


def relocated(text: str, move: Callable[[Path], Path | str]) -> str:
    """`file.py:name` with `move` applied to its file. Any other text stays as it is."""
    reference = parse(text)
    return f"{move(reference.file)}:{reference.name}" if reference and reference.file else text


def absolute(text: str) -> str:
    return relocated(text, Path.resolve)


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
        if is_installed(Path(file)) or _imported_from(Path.cwd(), module.__name__, Path(file)):
            return f"{module.__name__}:{name}"
        if not module.__package__ and file.endswith(".py"):
            return f"{file}:{name}"
    return register(function)


def resolve(text: str) -> Callable[..., Any]:
    if (reference := parse(text)) is None:
        raise InputError(f"'{text}' is neither package.module:name nor file.py:name.")
    place, name = reference
    if place == LOCAL:
        if name not in _local_objects:
            raise InputError(
                f"'{name}' was defined in a notebook or script, so its code is not stored. "
                f"Pass it again, as in ensemblage.load(run, models=[{name}])."
            )
        return _local_objects[name]
    if file := reference.file and reference.file.resolve():
        is_standard = file.is_relative_to(_STANDARD_LIBRARY) and not is_installed(file)
    else:
        is_standard = _in_standard_library(place)
    if is_standard:  # Importing some of its modules already has effects.
        raise _standard_library_error(text)
    found: Any = _import_file(file) if file else _import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{place} defines no '{name}'.")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{text} is a {type(found).__name__}, not a function or class.")
    inner = getattr(found, "func", found)  # Of a functools.partial.
    owner = getattr(inner, "__self__", None)
    if _in_standard_library(getattr(inner, "__module__", None) or type(owner).__module__):
        raise _standard_library_error(text)
    return found


def search_stored_code(folder: Path) -> None:
    """Makes the copies of the user's modules in a saved model importable."""
    _stored_folders.add(str(folder))
    search_in(folder)


@contextmanager
def without_stored_code() -> Iterator[None]:
    """Hides the modules of runs loaded earlier, and leaves `sys.path` as it was.

    They would stand in for the user's current files of the same name, and may be deleted by now.
    """
    path, folders = list(sys.path), [folder for folder in _folders if folder in _stored_folders]
    names = [
        name
        for name, module in list(sys.modules.items())
        if any(Path(_location(module)).is_relative_to(folder) for folder in folders)
    ]
    hidden = {name: sys.modules.pop(name) for name in names}
    for paths in (_folders, sys.path):
        paths[:] = [entry for entry in paths if entry not in folders]
    try:
        yield
    finally:
        sys.path[:] = path
        _folders.extend(folders)
        sys.modules.update(hidden | sys.modules)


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
        and not is_installed(Path(file))
        and any(_imported_from(root, name, Path(file)) for root in roots)
        and Path(file).exists()
    ]


def user_files() -> dict[Path, bytes]:
    """The content of those modules' files."""
    files = [Path(str(module.__file__)) for module in user_modules()]
    return {file: file.read_bytes() for file in files}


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


def search_in(folder: Path | str) -> None:
    # Appended, so that a user's analysis.py or members.py cannot shadow our packages.
    for paths in (_folders, sys.path):
        if str(folder) not in paths:
            paths.append(str(folder))
    importlib.invalidate_caches()


def _location(module: ModuleType) -> str:
    """Its file, or the folder of a package that has none."""
    own = getattr(module, "__dict__", {})
    spec = own.get("__spec__")
    if spec is not None and spec.origin is None and spec.submodule_search_locations is not None:
        return next(iter(spec.submodule_search_locations), "")
    return str(own.get("__file__"))


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _in_standard_library(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _standard_library_error(reference: str) -> InputError:
    return InputError(f"{reference} is part of Python's standard library, and is never called.")


def is_installed(file: Path) -> bool:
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
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    # Named by content too: two files called model.py, or an edited one, must not mix.
    name = f"_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    search_in(path.parent)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
