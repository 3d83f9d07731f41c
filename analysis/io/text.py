"""How counts and users' text are written in messages."""

from collections.abc import Iterable


def printable(text: object, limit: int | None = None) -> str:
    """One line with control characters escaped, which could steer a terminal or break an SVG."""
    clean = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    if limit is None or len(clean) <= limit:
        return clean
    # Long names tend to differ at their ends.
    return f"{clean[: limit // 2]}\N{HORIZONTAL ELLIPSIS}{clean[-(limit // 2) + 1 :]}"


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def quoted(value: object) -> str:
    """The user's text on one short line, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(values: Iterable[object], most: int = 8) -> str:
    items = list(values)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(quoted, items[:most])) + rest


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
