"""A Hugging Face model's files: in a folder, in the hub's cache, or on the hub."""

import json
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_VOCABULARIES = (
    *("tokenizer.json", "vocab.txt", "merges.txt", "tokenizer.model"),
    *("spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
_IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")


class HubUnreachableError(InputError):
    """The cache does not know whether a model has a file, and the hub does not answer."""


def is_cached(name: str, revision: str) -> bool:
    """Whether the hub's cache has the model's weights, and its tokenizer or image settings."""

    def has(file: str) -> bool:
        return isinstance(_in_cache(name, file, revision), str)

    def has_shards(weights: str) -> bool:
        index = _in_cache(name, f"{weights}.index.json", revision)
        return isinstance(index, str) and all(map(has, _read(index)["weight_map"].values()))

    if name.startswith(("/", ".", "~")) or not has("config.json"):
        return False
    has_weights = any(has(file) or has_shards(file) for file in _WEIGHTS)
    has_tokenizer = has("tokenizer_config.json") and any(map(has, _VOCABULARIES))
    return has_weights and (has_tokenizer or any(map(has, _IMAGE_SETTINGS)))


def read_json(name: str, file: str, revision: str) -> Any:
    """A file of a model that has been loaded, or None if it has no such file."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if Path(name).is_dir():
        return _read(Path(name, file)) if Path(name, file).is_file() else None
    known = _in_cache(name, file, revision)
    if known is not None:
        return _read(known) if isinstance(known, str) else None
    # By its commit, since asking by branch would move the cache on to a model that it lacks.
    commit = Path(_in_cache(name, "config.json", revision)).parent.name
    try:
        HfApi().file_exists(name, file, revision=commit)  # Unlike a download, it does not retry.
    except Exception as error:  # The hub's HTTP client has its own kinds.
        raise HubUnreachableError(f"{file} of {name} is not in the hub's cache.") from error
    try:
        return _read(hf_hub_download(name, file, revision=commit))
    except EntryNotFoundError:  # The cache now knows that too.
        return None


def _in_cache(name: str, file: str, revision: str) -> Any:
    """The file's path, None if the cache knows nothing, or a mark that there is no such file."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(name, file, revision=revision)


def _read(file: str | Path) -> Any:
    return json.loads(Path(file).read_bytes())
