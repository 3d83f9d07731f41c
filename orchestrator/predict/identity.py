"""What a folder of predictions depends on, so that a resume continues the same job."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis.io.file import File
from members.data.chunked import ChunkedInput
from orchestrator.predict.chunks import ChunkPredictor

# Up to this size, files count by their content: a job's uploads get new times on every attempt.
_MOST_BYTES_READ = 128 << 20


def job_identity(predictor: ChunkPredictor, inputs: Any, chunked: ChunkedInput) -> dict[str, Any]:
    request = replace(predictor.request, predictor=predictor.predictor)
    files = list(chunked.files)
    if not files and isinstance(inputs, str | os.PathLike):
        place = Path(inputs).expanduser()
        files = [File(path) for path in (place, *sorted(place.rglob("*"))) if os.path.isfile(path)]
    return {
        "model": _digest(content for _, content in predictor.model.files()),
        "choice of options": _digest([repr((request, predictor.calibration)).encode()]),
        "input": [chunked.rows, _digest(_marks(files))],
    }


def _marks(files: list[File]) -> Iterable[bytes]:
    stats = [file.stat() for file in files]
    is_small = sum(size for size, _ in stats) <= _MOST_BYTES_READ
    for file, stat in zip(files, stats, strict=True):
        if is_small:
            with file.open() as content:
                yield content.read()
        else:
            yield repr((file.name, stat)).encode()


def _digest(contents: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()
