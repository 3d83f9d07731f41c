"""Places in object stores, such as s3://bucket/run."""

import re


def is_uri(place: object) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", str(place)) is not None
