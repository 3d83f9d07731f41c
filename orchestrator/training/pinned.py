"""What a run began with beyond its config and its data's fingerprint, to check a resume against."""

import ast
import hashlib
import inspect
import textwrap
from pathlib import Path
from typing import Any

from members import references
from members.data.checksums import Checksums
from members.data.loading import Data
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError

Pins = dict[str, Any]
"""By what it is of, in words: a hash, a Dataset's checksums, or None where nothing can be read."""

_DATASET, _MODEL = "the Dataset", "the model's code in "


def pins_of(config: Config, data: Data) -> Pins:
    pins: Pins = {}
    if data.trained:
        seen = b"" if data.seen_inputs is None else data.seen_inputs.tobytes()
        pins["the run that --from names"] = _digest(seen, *(m.weights for m in data.trained))
    for kind in config.ensemble.kinds():
        if kind.weights:
            file = Path(kind.weights).expanduser()
            pins[f"the weights file {file.name}"] = _digest(file.read_bytes())
        if references.is_reference(kind.model):
            pins[_MODEL + kind.model.rpartition("/")[2]] = _code_digest(kind.model)
    for each in data.imported:
        pins[f"the trees in {each.member.file}"] = _digest(each.member.content)
    for key, reference in config.objective.own_functions().items():
        pins[f"objective.{key} in {reference.rpartition('/')[2]}"] = _code_digest(reference)
    if data.checksums is not None:
        pins[_DATASET] = data.checksums._asdict()
    return pins


def check_pins(now: Pins, before: Pins | None) -> list[str]:
    """Refuses what has changed since the run began, and warns of what may have.

    `before` is None for a run that a released version began.
    """
    warnings, unchecked = [], []
    for what, pin in now.items():
        if before is not None and what not in before:
            continue  # A sweep's new point.
        if pin is None or before is None or before[what] is None:
            unchecked.append(what)
        elif what.startswith(_MODEL):
            # Mending a model that crashed is a reason to resume, and its weights must still fit.
            if pin != before[what]:
                warnings.append(f"Since the run began, {what} has changed. It goes on with that.")
        elif not _same(what, pin, before[what]):
            raise ConfigError(
                f"Cannot resume: {what} has changed since the run began. Put it back, or start a "
                "new run with another --out."
            )
        elif what == _DATASET and pin["checked"] < pin["examples"]:
            unchecked.append(f"{pin['examples'] - pin['checked']:,} of the Dataset's inputs")
    if unchecked:
        warnings.append(
            f"Resuming without a check that these are as the run began: {'; '.join(unchecked)}. "
            "If one has changed, the results may not hold."
        )
    return warnings


def _same(what: str, pin: Any, before: Any) -> bool:
    if what == _DATASET:
        return Checksums(**pin).agree_with(Checksums(**before))
    return bool(pin == before)


def _digest(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _code_digest(text: str) -> str | None:
    """Of the function's file and the files beside it that it imports, without their comments."""
    function = references.resolve(text)
    try:
        if text.startswith(references.LOCAL):  # The rest of a script may change, as to resume.
            sources = [textwrap.dedent(inspect.getsource(function))]
        else:
            reference = references.parse(text)
            assert reference is not None
            file = reference.file or Path(inspect.getfile(inspect.unwrap(function)))
            sources = [each.read_text("utf-8") for each in _with_imports(file)]
        return _digest(*(ast.unparse(ast.parse(source)).encode() for source in sources))
    except (OSError, TypeError, SyntaxError, ValueError):
        return None


def _with_imports(file: Path) -> list[Path]:
    files = [file]
    for each in files:
        for module in references.imports_of(each):
            imported = file.parent / f"{module.replace('.', '/')}.py"
            if imported.is_file() and imported not in files:
                files.append(imported)
    return files
