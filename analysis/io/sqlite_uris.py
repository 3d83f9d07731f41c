"""Converts between a SQLite file and its SQLAlchemy URI."""

from pathlib import Path
from urllib.parse import unquote

_PREFIX = "sqlite:///"


def sqlite_file(uri: str) -> Path | None:
    """The file that a URI names, or None if it is of another kind."""
    if not uri.startswith(_PREFIX):
        return None
    return Path(unquote(uri.removeprefix(_PREFIX).partition("?")[0]))


def sqlite_uri(file: Path, options: str = "") -> str:
    """The URI of a file, whatever its name holds. `options` is a query string."""
    path = str(file).replace("%", "%25").replace("?", "%3F")
    return f"{_PREFIX}{path}{options and '?'}{options}"
