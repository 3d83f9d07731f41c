"""From bytes to text: the one place that decodes."""

import codecs
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from analysis.io.errors import TableError

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_CODE_PAGES = [f"cp{n}" for n in (1252, 1250, 1251, *range(1253, 1258), 932, 936, 949, 950, 874)]


class Decoder:
    """Decodes a file in the encoding declared, or else in Unicode or one of `code_pages`.

    Attributes:
        encoding: What the blocks so far were found to be in.
    """

    def __init__(
        self, source: str, encoding: str | None = None, code_pages: Sequence[str] = ("cp1252",)
    ) -> None:
        self._source, self._declared, self._code_pages = source, encoding, code_pages
        self.encoding = encoding or "ascii"

    def texts(self, blocks: Iterable[bytes]) -> Iterator[str]:
        """The first block that is more than ASCII tells the encoding."""
        decoder = None
        try:
            for number, block in enumerate(blocks):
                if decoder is None and not self._declared and _is_plain(block):
                    yield block.decode("ascii")
                    continue
                if decoder is None:
                    self.encoding = self._declared or self._detect(block)
                    decoder = codecs.getincrementaldecoder(self.encoding)()
                text = decoder.decode(block)
                yield text if number else text.removeprefix("\ufeff")
            if decoder is not None:
                yield decoder.decode(b"", final=True)
        except UnicodeError as error:
            message = f"{self._source} is not text in {self.encoding} ({error}). Save it as UTF-8."
            raise TableError(message, "Or set data.encoding.") from None

    def _detect(self, block: bytes) -> str:
        if block[:2].count(0) == 1:  # chardet 7 swaps the bytes of numbers in UTF-16 without a BOM.
            return "utf-16-be" if block[0] == 0 else "utf-16-le"
        with contextlib.suppress(UnicodeError):  # By far the most common, and chardet is slow.
            if "\0" not in codecs.getincrementaldecoder("utf-8")().decode(block):
                return "utf-8"
        import chardet

        options: dict[str, Any] = {
            "include_encodings": [*_UNICODE, *self._code_pages],
            "no_match_encoding": self._code_pages[0],
            "compat_names": False,
            "max_bytes": len(block) + 1,
        }
        return chardet.detect(block, **options)["encoding"] or "utf-8"


def _is_plain(block: bytes) -> bool:
    """UTF-16 and UTF-32 may be all bytes below 128 too, but with zeros among them."""
    return block.isascii() and b"\0" not in block


def decode(raw: bytes, source: str) -> tuple[str, str]:
    """The text of a whole file, and its encoding."""
    decoder = Decoder(source)
    return "".join(decoder.texts([raw])), decoder.encoding


def code_pages_for(names: Sequence[str]) -> list[str]:
    """cp1252 or, if it cannot spell these column names, the Windows code pages that can.

    Given more choice, chardet often takes a table in cp1252 for one in cp1250.
    """
    text = "".join(names)
    pages = [page for page in _CODE_PAGES if text.encode(page, "ignore").decode(page) == text]
    return ["cp1252"] if "cp1252" in pages or not pages else pages
