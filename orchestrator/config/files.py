"""Reads and writes configs: defaults, then the file, then overrides.

- Keys may be nested or dotted. A number selects from a list: `ensemble.members.0.count=2`.
- The syntax is YAML 1.2, so `2e-4` is a number, `010` is ten and `no` is a word.
- A relative path is looked up in the working folder, then beside the config file.
- The limits are 1,024 members, and a config of 256 KiB, 50,000 values and 20 levels. Anchors and
  merge keys (`<<`) work, and count as expanded.
- Secrets in a URI (its password, and query parameters such as `token` or `sig`) are left out of
  messages, the run's folder and MLflow. Other arguments of your own functions are stored, since
  resuming and loading pass them again: read secrets from the environment there.
"""

import copy
import datetime
import io
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from analysis.io.decoding import decode
from analysis.io.errors import InputError
from analysis.io.redaction import redact, redact_values
from members import references
from orchestrator.config.messages import explain
from orchestrator.config.schema import Config
from orchestrator.config.sweep import SweepSettings
from orchestrator.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_CHARACTERS = 2_000_000
MAX_DEPTH = 20
_NAMES_A_FILE = re.compile(
    r"data\.(source|validation|test|unlabelled)|ensemble\.(members\.\d+\.)?(model|weights|backbone)"
    r"|objective\.(loss|measure)"
)
ConfigSource = str | Path | Mapping[str, Any]


def load_config(
    source: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """A checked config from a file, a shipped name or a mapping, with dotted overrides."""
    try:
        return Config.model_validate(_merged(source, overrides, defaults))
    except ValidationError as error:
        raise ConfigError(explain(error)) from None


def load_tracking_uri(source: ConfigSource, overrides: Mapping[str, Any]) -> str | None:
    """Of a config that need not be complete."""
    # The overrides of other keys may reach into lists that only the defaults will bring.
    own = {key: value for key, value in overrides.items() if key.startswith("tracking")}
    uri = _merged(source, own).get("tracking", {}).get("uri")
    return uri if isinstance(uri, str) else None


def _merged(
    source: ConfigSource,
    overrides: Mapping[str, Any] | None,
    defaults: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    if isinstance(source, Mapping):
        given = _plain(source, "The config")
    else:
        file = find_config(source)
        given = _read(file)
    tree: dict[str, Any] = {"data": {}} | copy.deepcopy(dict(defaults or {}))
    for key, value in given.items():
        _assign(tree, str(key), value)
    if not isinstance(source, Mapping):
        _look_beside(tree, file.parent)
    for key, value in _plain(overrides or {}, "An override").items():
        _assign(tree, key, value)
    return tree


def split_arguments(first: str, rest: list[str]) -> tuple[ConfigSource, list[str]]:
    """The config and the overrides of a command line, which may hold overrides alone."""
    is_override = re.match(r"[\w.]+=", first) and not os.path.exists(first)
    return ({}, [first, *rest]) if is_override else (first, rest)


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key.strip():
            raise ConfigError(
                f"'{redact(word)}' is not an override. Write key=value, as in ensemble.size=8."
            )
        # Anything but a collection, a quotation or one plain word is text as it stands.
        is_yaml = text.lstrip()[:1] in "[{'\"" or re.fullmatch(r"[\w.+-]+", text.strip())
        is_text = not is_yaml or text.startswith(("---", "...")) or text == "-"
        overrides[key.strip()] = text if is_text else _parse(text, redact(word)[:80])
    return overrides


def public_settings(config: Config, keep_arguments: bool = False) -> dict[str, Any]:
    """The config without the secrets in its URIs, and without a sweep that is none.

    `keep_arguments` leaves those of the user's own functions whole, for a job that must call them.
    """
    tree = config.model_dump(exclude={"sweep"} if config.sweep == SweepSettings() else None)
    tree["tracking"]["uri"] = config.tracking.uri and redact(config.tracking.uri)
    tree["ensemble"]["start_from"] = (earlier := config.ensemble.start_from) and redact(earlier)
    for key, place in config.data.places().items():
        tree["data"][key] = redact(place)
    if not keep_arguments:
        tree |= {section: redact_values(tree[section]) for section in ("data", "ensemble")}
    return tree


def dump_config(config: Config, keep_arguments: bool = False) -> str:
    """YAML that `load_config` reads back."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(_plain(public_settings(config, keep_arguments), "The config"), text)
    return text.getvalue()


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def shipped_configs() -> Path:
    installed = Path(__file__).parents[1] / "configs"
    return installed if installed.is_dir() else Path(__file__).parents[2] / "configs"


def find_config(name: str | Path) -> Path:
    shipped = shipped_configs()
    for path in (Path(name).expanduser(), shipped / name, shipped / f"{name}.yaml"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob("*.yaml")))
    raise ConfigError(
        f"No config file '{redact(str(name))}'. Give a YAML file, or one of: {names}."
    )


def read_yaml(file: Path) -> Any:
    """The dicts, lists and scalars in a YAML file that is within the limits."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{file} is over {MAX_BYTES // 1024} KiB. Is it a config?")
        text, _ = decode(file.read_bytes(), str(file))
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    except InputError:
        text = "\0"
    if "\0" in text:
        raise ConfigError(f"{file} is not text. If it is data, pass data.source={file}.")
    return _parse(text.replace("\N{NO-BREAK SPACE}", " "), str(file))


def _read(file: Path) -> dict[Any, Any]:
    tree = read_yaml(file)
    if tree is not None and not isinstance(tree, dict):
        raise ConfigError(
            f"{file} holds no 'key: value' lines. If it is data, pass a config and "
            f"data.source={file}."
        )
    return tree or {}


def _parse(text: str, origin: str) -> Any:
    # YAML 1.2, where 2e-4 is a number, 010 is ten and no is a word.
    try:
        with warnings.catch_warnings(action="ignore"):
            if "*" in text:
                _check_expansion(YAML(typ="safe", pure=True).compose(text), origin)
            return _plain(YAML(typ="safe", pure=True).load(text), origin)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = redact(" ".join(str(error.problem).split()))[:150]
        raise ConfigError(f"{origin}{line} is not valid YAML: {problem}.") from None
    except RecursionError:
        raise ConfigError(f"{origin} nests deeper than {MAX_DEPTH} levels.") from None
    except ConfigError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _check_expansion(root: Node | None, origin: str) -> None:
    """Refuses aliases that expand too far, before the YAML library copies out each merge key."""
    pending, values, characters = [root] if root else [], 1, 0
    while pending:
        node = pending.pop()
        if isinstance(node, MappingNode):
            pending += [part for pair in node.value for part in pair]
            values += len(node.value)
        elif isinstance(node, SequenceNode):
            pending += node.value
            values += len(node.value)
        else:
            characters += len(node.value)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise ConfigError(
                f"{origin} is over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters once "
                "its aliases and merge keys are expanded."
            )


def _plain(tree: Any, origin: str) -> Any:
    """A copy made of dicts, lists and scalars, within the limits even once aliases expand."""
    seen = 0
    named: dict[str, Any] = {}

    def visit(node: Any, depth: int) -> Any:
        nonlocal seen
        seen += 1
        if depth > MAX_DEPTH or seen > MAX_VALUES:
            raise ConfigError(f"{origin} is over {MAX_VALUES:,} values or {MAX_DEPTH} levels deep.")
        if isinstance(node, Mapping):
            return {key: visit(value, depth + 1) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [visit(value, depth + 1) for value in node]
        if isinstance(node, Path | datetime.date):
            return str(node)
        if callable(node):
            reference = references.reference_to(node)
            if named.setdefault(reference, node) is not node:
                raise ConfigError(f"Two different functions are called {reference}. Rename one.")
            return reference
        return node.tolist() if hasattr(node, "tolist") else node

    return visit(tree, 0)


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key. A mapping given for a whole section adds to it."""
    parts = key.split(".", 2) if key.startswith("sweep.space.") else key.split(".")
    if len(parts) > MAX_DEPTH:
        raise ConfigError(f"{key[:60]}... nests deeper than {MAX_DEPTH} levels.")
    is_section = len(parts) == 1 and key != "seed" and key in Config.model_fields
    if is_section and (value is None or isinstance(value, dict)):
        for inner, inner_value in (value or {}).items():
            _assign(tree, f"{key}.{inner}", inner_value)
        return
    node: Any = tree
    for depth, part in enumerate(parts):
        place: Any = part
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            place = int(part)
        elif not isinstance(node, dict):
            raise ConfigError(f"Cannot set {key}: {'.'.join(parts[:depth])} has no '{part}'.")
        if depth == len(parts) - 1:
            node[place] = copy.deepcopy(value)
        else:
            if isinstance(node, dict) and node.get(place) is None:
                node[place] = {}
            node = node[place]


def _look_beside(tree: dict[str, Any], folder: Path) -> None:
    """A file that is not in the working folder may lie beside the config that names it."""
    for key, value in flatten(tree).items():
        if _NAMES_A_FILE.fullmatch(key) and isinstance(value, str):
            file = reference.place if (reference := references.parse(value)) else value
            if file and not os.path.exists(file) and os.path.exists(folder / file):
                _assign(tree, key, str(folder / value))
