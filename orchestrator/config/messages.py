"""Words a failed validation as one line: the key, the value and the remedy."""

import difflib
import typing
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from analysis.io.redaction import redact
from orchestrator.config.schema import Config


def config_keys(
    model: type[BaseModel] = Config, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key with its field; N stands for a position in a list."""
    for name, field in model.model_fields.items():
        if _is_section(field.annotation):
            yield from config_keys(
                typing.cast(type[BaseModel], field.annotation), f"{prefix}{name}."
            )
            continue
        yield prefix + name, field
        for inner in filter(_is_section, typing.get_args(field.annotation)):
            listed = typing.get_origin(field.annotation) is list
            yield from config_keys(inner, f"{prefix}{name}.{'N.' if listed else ''}")


def explain(failure: ValidationError) -> str:
    errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    first = errors[0]
    path = [str(part) for part in first["loc"]]
    if first["type"] in ("extra_forbidden", "invalid_key"):
        value = first["input"]
        inner = [str(next(iter(value)))] if isinstance(value, dict) and value else []
        return _unknown_key(".".join(path + inner))
    if first["type"] == "missing":
        return f"{'.'.join(path)} is not set, and has no default."
    key = ".".join(_known_part(path))
    causes = dict.fromkeys(
        error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        for error in errors
        if ".".join(_known_part([str(part) for part in error["loc"]])) == key
    )
    if first["type"] == "value_error" and isinstance(first["input"], dict):
        return redact(next(iter(causes)))
    shown = redact(repr(first["input"]))[:80]
    if first["type"] == "model_type":
        return f"{key} must hold 'key: value' pairs, but is {shown}."
    cause = redact("; or ".join(causes)).rstrip(".")
    return f"{key}={shown}: {cause[0].lower()}{cause[1:]}."


def _is_section(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _known_part(path: list[str]) -> list[str]:
    """Drops what pydantic appends to a key to tell the alternatives of a union apart."""
    keys = dict(config_keys())
    for end in range(len(path), 0, -1):
        if ".".join("N" if part.isdecimal() else part for part in path[:end]) in keys:
            return path[:end]
    return path


def _unknown_key(key: str) -> str:
    keys = [name for name, _ in config_keys() if ".N." not in name or ".members." in key]
    last = key.rpartition(".")[2]
    close = difflib.get_close_matches(key, keys, n=1, cutoff=0.85)
    elsewhere = [name for name in keys if name.rpartition(".")[2] == last]
    nearest = close or elsewhere or difflib.get_close_matches(key, keys, n=1, cutoff=0.4)
    return f"Unknown key '{redact(key)}'." + (f" Did you mean '{nearest[0]}'?" if nearest else "")
