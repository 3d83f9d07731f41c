"""When two spellings are one word."""

import unicodedata
from decimal import Decimal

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


def spelled(value: float | Decimal) -> str:
    """One spelling per number, so that 3, 3.0 and 3,00 name the same category."""
    return str(int(value)) if float(value).is_integer() else repr(float(value))


def tidy_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").split())


def folded(name: str) -> str:
    """A column's name without case, spacing or a leading #."""
    return plain(tidy_name(name)).lstrip("#").casefold().replace("_", "").replace(" ", "")
