"""Categories and labels that differ only in case or a final full stop."""

from collections.abc import Iterable

from analysis.io.spelling import plain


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
