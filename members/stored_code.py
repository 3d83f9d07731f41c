"""The copy of the user's code in a saved model."""

import hashlib
import logging
import sys
import warnings
from pathlib import Path

from analysis.io.atomic import atomic_write
from analysis.io.errors import InputError
from members import references
from members.models.building import torchvision_names


def store_code(folder: Path, model: str) -> str:
    """Copies the user's modules to code/, and returns the reference that finds them there."""
    reference = references.parse(model)
    if reference is None or reference.place == references.LOCAL:
        return model
    root = reference.file.resolve().parent if reference.file else Path.cwd()
    files = {
        file.relative_to(root).as_posix(): content
        for file, content in sorted(references.user_files().items())
        if file.suffix == ".py" and file.is_relative_to(root)
    }
    # A folder of its own, since two models may come from files of the same name.
    kept = f"code/{hashlib.sha256(repr(files).encode()).hexdigest()[:8]}"
    for name, content in files.items():
        atomic_write(folder / kept / name, content)
    return references.relocated(model, lambda file: f"{kept}/{file.name}")


def is_trusted(model: str) -> bool:
    """Whether it is a built-in model or one of torchvision's."""
    if (reference := references.parse(model)) is None:
        return True
    return reference.place == "torchvision.models" and reference.name in torchvision_names()


def allow_code(folder: Path, models: list[str], trust_code: bool) -> None:
    """Makes the stored modules importable, if the user trusts them."""
    named = ", ".join(repr(model) for model in models)
    if not trust_code:
        raise InputError(
            f"Loading this run would run {named}, which is neither Ensemblage's nor torchvision's "
            "code. If you trust it, leave out --no-trust-code (trust_code=False)."
        )
    logging.getLogger("ensemblage").warning("Running code that this run names: %s.", named)
    for code in sorted(folder.resolve().glob("code/*")):
        references.search_stored_code(code)


def warn_of_other_code(folder: Path) -> None:
    """Python imports a module once, so one of the same name wins over the stored copy."""
    own = references.user_modules()
    for stored in folder.glob("code/*/**/*.py"):
        parts = stored.relative_to(folder).with_suffix("").parts[2:]
        module = sys.modules.get(".".join(parts).removesuffix(".__init__"))
        used = Path(getattr(module, "__file__", None) or stored)
        is_users = module in own and used.is_file()
        if is_users and used.read_bytes() != stored.read_bytes():
            warnings.warn(
                f"{used} is in use, and differs from the copy that the run was trained with, "
                f"{stored}. Predictions may differ too.",
                stacklevel=2,
            )
