"""Removes passwords and tokens from the URIs in a text."""

import re
from typing import Any

_SCHEME = r"(?<![\w+.-])[\w+.-]+://"
# From the user's name to the end of the word, or to the next URI in it.
_WITH_COLON = re.compile(rf"({_SCHEME})([^\s/:?#\[]*):((?:(?!{_SCHEME})\S)*)")
_PORT = re.compile(r"\d{1,5}(?:[/?#]|['\")\]]*[,;])")
_HOST = re.compile(r"@([\w.:\[\]-]+)(?=[/?#'\",;)]|$)")
_BUCKET_SCHEMES = ("s3://", "s3a://", "gs://", "gcs://")
_QUERY = re.compile(r"\?([^\s'\"]*[^\s'\".,:;)])")
_SECRET_NAME = re.compile(
    r"auth|key|pass|sig|odbc_connect"
    r"|[\w.-]*(password|passwd|pwd|secret|token|signature|credentials?)"
    r"|[\w.-]*(api|access|account|private|secret)[-_]?key",
    re.IGNORECASE,
)


def redact(text: str, mask: str = "") -> str:
    """The text without the passwords and the secret query parameters of its URIs.

    Without a `mask` to put in their place, what remains is a URI that works with credentials from
    the environment, so it may be stored.
    """
    text = _WITH_COLON.sub(lambda found: _redact_password(found, mask), text)
    return _QUERY.sub(lambda found: _redact_query(found[1], mask), text)


def redact_values(tree: Any) -> Any:
    """A copy of nested dicts and lists, with `redact` applied to each text that holds a URI."""
    if isinstance(tree, dict):
        return {key: redact_values(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [redact_values(value) for value in tree]
    return redact(tree) if isinstance(tree, str) and "://" in tree else tree


def _redact_password(found: re.Match[str], mask: str) -> str:
    scheme, user, rest = found.groups()
    is_port = _PORT.match(rest) and scheme.lower() not in _BUCKET_SCHEMES
    if "@" not in rest or is_port or scheme.lower() == "file://":
        return found[0]
    return f"{scheme}{user}{mask and ':'}{mask}{rest[_end_of_password(rest) :]}"


def _end_of_password(rest: str) -> int:
    """The position of the @ before the host. Passwords, paths and queries may all hold others."""
    for host in _HOST.finditer(rest):
        has_query = re.match(r"[^@]*\?[\w.-]+=", rest[host.end() :])
        if has_query or host[1] == "localhost" or re.search(r"\w\.\w|:\d+$", host[1]):
            return host.start()
    # In doubt, hide part of a path rather than show part of a password.
    return rest.rindex("@")


def _redact_query(query: str, mask: str) -> str:
    kept = []
    for parameter in query.split("&"):
        name, equals, value = parameter.partition("=")
        if not (equals and _SECRET_NAME.fullmatch(name)):
            # The value may be a URI with a query of its own.
            start, mark, inner = value.partition("?")
            is_secret = mark and _SECRET_NAME.fullmatch(inner.partition("=")[0])
            kept.append(f"{name}={start}" if is_secret else parameter)
        elif mask:
            kept.append(f"{name}={mask}")
    return f"?{'&'.join(kept)}" if kept else ""
