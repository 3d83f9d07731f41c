"""Random streams that depend on what is drawn, never on which process draws it."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same on every machine for the same parts."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
