"""From a file to its text: the one place that unpacks and decodes."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError, TableError
from analysis.io.memory import require_memory

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_CODE_PAGES = [f"cp{n}" for n in (1252, 1250, 1251, *range(1253, 1258), 932, 936, 949, 950, 874)]
_MEMORY_PER_BYTE, _MEMORY_PER_CELL, _MEMORY_PER_ROW = 6, 8, 160
"""What loading a text table takes at most, by benchmarks/table_loading.py."""


def read_bytes(path: Path) -> bytes:
    """The unpacked content. It is measured first, as a small archive may unpack to any size."""
    needed = 0
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            while block := file.read(2**22):
                cells = len(block) - len(block.translate(None, b",;|\t "))
                needed += len(block) * _MEMORY_PER_BYTE + cells * _MEMORY_PER_CELL
                needed += block.count(b"\n") * _MEMORY_PER_ROW
                require_memory(needed, f"Reading {path.name}")
            file.seek(0)
            return file.read()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def decode(
    raw: bytes, source: str, encoding: str | None = None, code_pages: Sequence[str] = ("cp1252",)
) -> tuple[str, str]:
    """The text and its encoding: the one declared, or else Unicode or one of `code_pages`."""
    import chardet

    if raw[:2].count(0) == 1:  # chardet 7 swaps the bytes of numbers in UTF-16 without a BOM.
        encoding = encoding or ("utf-16-le", "utf-16-be")[raw[0] == 0]
    options: dict[str, Any] = {"include_encodings": [*_UNICODE, *code_pages], "compat_names": False}
    options |= {"no_match_encoding": code_pages[0], "max_bytes": len(raw) + 1}
    encoding = encoding or chardet.detect(raw, **options)["encoding"] or "utf-8"
    try:
        return raw.decode(encoding).removeprefix("\ufeff"), encoding
    except UnicodeError as error:
        message = f"{source} is not text in {encoding} ({error}). Save it as UTF-8."
        raise TableError(message, "Or set data.encoding.") from None


def code_pages_for(names: Sequence[str]) -> list[str]:
    """cp1252 or, if it cannot spell these column names, the Windows code pages that can.

    Given more choice, chardet often takes a table in cp1252 for one in cp1250.
    """
    text = "".join(names)
    pages = [page for page in _CODE_PAGES if text.encode(page, "ignore").decode(page) == text]
    return ["cp1252"] if "cp1252" in pages or not pages else pages
