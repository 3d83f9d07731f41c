"""When two spellings are one word."""

import unicodedata
from collections.abc import Iterable

FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TYPOGRAPHY = FULL_WIDTH | str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014", "''\"\"----", "\u00ad\u200b\u2060\ufeff"
)


def plain(word: str) -> str:
    """Without the differences that only a keyboard or a program makes."""
    if not word.isascii():
        word = unicodedata.normalize("NFC", word).translate(_TYPOGRAPHY)
    # Spreadsheets write TRUE, Python True and Arrow true.
    return word.lower() if word.lower() in ("true", "false") else " ".join(word.split())


def loose(word: str) -> str:
    """Also without case and a final full stop, which in codes may mean something."""
    return plain(word).casefold().removesuffix(".")


def lookalikes(words: Iterable[str]) -> tuple[str, str] | None:
    """The first two words that differ only loosely."""
    seen: dict[str, str] = {}
    for word in words:
        if (other := seen.setdefault(loose(word), word)) != word:
            return other, word
    return None


def respellings(words: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each new word that loosely matches exactly one known word, that one."""
    known = set(known)
    alike: dict[str, list[str]] = {}
    new = [word for word in words if word not in known]
    for word in known if new else ():
        alike.setdefault(loose(word), []).append(word)
    return {word: found[0] for word in new if len(found := alike.get(loose(word), [])) == 1}
