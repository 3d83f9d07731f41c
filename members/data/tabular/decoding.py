"""From a file's bytes to text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError
from members.data.diagnostics import Diagnostics
from members.data.limits import machine_memory, require_memory

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CODE_PAGES = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "gb18030", "cp949", "cp950", "cp874", "mac_roman", "cp850"),
)
_MEMORY_PER_BYTE = 8
_SAMPLE_BYTES = 2**18


def read_text(
    path: Path, encoding: str | None, expected: Collection[str], diagnostics: Diagnostics
) -> str:
    """With \\n as its only line end. `expected` holds words that may give the encoding away."""
    raw = _read_bytes(path)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path.name} is a workbook or an archive. Save the table as CSV.")
    encoding = encoding or _evident_encoding(raw)
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeError as error:
        if encoding:
            raise InputError(
                f"{path.name} is not {encoding} ({error}); set data.encoding."
            ) from None
        text = _decode_legacy(raw, path.name, expected, diagnostics)
    text = text.lstrip("\ufeff").rstrip("\x1a\0")
    if "\r" in text:
        text = re.sub("\r+\n|\r", "\n", text)
    markup = re.match(r'\s*(\[\s*)?\{\s*"|\s*<(\?xml|!doctype|html)', text, re.IGNORECASE)
    if markup or text.count("\0", 0, 1000) > 1:
        raise InputError(f"{path.name} is not a CSV, TSV, Parquet or .npz file.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path.name}, line {line} holds a NUL byte. Is the file damaged?")
    return text


def _read_bytes(path: Path) -> bytes:
    require_memory(path.stat().st_size * _MEMORY_PER_BYTE, f"Reading {path.name}")
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            raw = b"".join(_blocks(file, machine_memory() // 2 // _MEMORY_PER_BYTE))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    require_memory(len(raw) * _MEMORY_PER_BYTE, f"Reading {path.name}")
    return raw


def _blocks(file: Any, most: int) -> Iterator[bytes]:
    """Stops just past `most` bytes, as a small archive may unpack to any size."""
    while most >= 0 and (block := file.read(2**24)):
        most -= len(block)
        yield block


def _evident_encoding(raw: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if raw.startswith(mark):
            return encoding
    even, odd = raw[0:400:2], raw[1:400:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and 0 not in letters:
            return encoding
    return None


def _decode_legacy(
    raw: bytes, source: str, expected: Collection[str], diagnostics: Diagnostics
) -> str:
    """Text that is not UTF-8. Bytes alone cannot prove a code page, so a guess is announced."""
    lenient = raw.decode("utf-8", errors="replace")
    plain = len(raw.translate(None, bytes(range(128, 256))))
    if (broken := lenient.count("\ufffd")) < (len(lenient) - plain) / 2:
        line = lenient.count("\n", 0, lenient.index("\ufffd")) + 1
        raise InputError(
            f"{source} is UTF-8 but for {broken:,} of its bytes, the first in line {line}. "
            "Save it in one encoding, or set data.encoding."
        )
    for encoding in _pages_that_spell(raw[:_SAMPLE_BYTES], expected):
        with contextlib.suppress(UnicodeError):
            text = raw.decode(encoding)
            diagnostics.note(
                f"{source} is not UTF-8, so it was read as {encoding} (data.encoding)."
            )
            return text
    # Latin-1 has a character for the five bytes that cp1252 lacks, so no two words merge.
    table = "".join(bytes([n]).decode("cp1252", "ignore") or chr(n) for n in range(256))
    text = codecs.charmap_decode(raw, "strict", table)[0]
    # Western words seldom have three accents in a row, or a symbol among their letters.
    odd = re.search(
        r"\w*([^\0-\x7f]{3}|[\x80-\x9f\u0192]|[a-z][\xa1-\xac\xb3\xb9][a-z])\w*",
        text[:_SAMPLE_BYTES],
    )
    if odd:
        diagnostics.warn(
            f"{source} is not UTF-8, and as cp1252 it holds {odd[0][:30]!r}. If that is garbled, "
            "set data.encoding: cp1250 is Central European, cp1251 Cyrillic, cp932 Japanese."
        )
    else:
        diagnostics.note(f"{source} is not UTF-8, so it was read as cp1252 (data.encoding).")
    return text


def _pages_that_spell(sample: bytes, expected: Collection[str]) -> list[str]:
    """The code pages under which the sample holds most of the expected words, if any."""
    words = [word for word in expected if not word.isascii()][:200]
    texts = {page: sample.decode(page, "replace") for page in _CODE_PAGES} if words else {}
    hits = {page: sum(word in text for word in words) for page, text in texts.items()}
    return [page for page, count in hits.items() if count == max(hits.values()) > 0]
