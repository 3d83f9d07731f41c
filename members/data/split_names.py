"""The words by which users' files, folders and keys name a split."""

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_name(word: str) -> str | None:
    return _SPLIT_NAMES.get(word.lower())
