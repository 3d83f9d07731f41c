"""The archive that becomes a job's working folder.

Our packages lie at its root, which Ray puts first on every worker's path. The user's files lie
under user-files/, where an analysis.py of theirs hides nothing and no .gitignore drops any.
"""

import os
import shlex
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from members.references import OUR_PACKAGES
from orchestrator.cluster.jobs.user_files import files_in
from orchestrator.errors import ConfigError
from orchestrator.machine import version_of

RAY_UPLOAD_LIMIT = 100 * 2**20
ENTRYPOINT = "exec sh start.sh"
_CONFIG_FILE = "job.yaml"
_FINDS_DEPENDENCIES = (
    "import importlib.util as u, sys; "
    "sys.exit(not all(map(u.find_spec, ['pydantic', 'ray', 'safetensors', 'torch', 'typer'])))"
)
# The client's own Python comes last: nodes that share its file system may have it off their PATH.
_START = """\
cd {folder} || exit 1
for python in python python3 {own_python}; do
  "$python" -P -c {check} 2>/dev/null && exec "$python" -P -m ensemblage {words}
done
echo "Error: No Python on the cluster's PATH has Ensemblage's dependencies." \\
  "Install them on every node, or list them under pip in --runtime-env." >&2
exit 2
"""


def write_bundle(
    archive: Path, files: Mapping[Path, Path], words: Sequence[str], config: str | None
) -> None:
    """The job runs `ensemblage WORDS`, with the path of any config after the first word.

    The words are in the archive, since Ray shows its entrypoint, passwords included, to all.
    """
    root = Path(os.path.commonpath([Path.cwd(), *(file.parent for file in files)]))
    folder = Path("user-files", Path.cwd().relative_to(root))
    shipped = [] if config is None else ["../" * len(folder.parts) + _CONFIG_FILE]
    start = _START.format(
        words=shlex.join([words[0], *shipped, *words[1:]]),
        folder=shlex.quote(folder.as_posix()),
        own_python=shlex.quote(sys.executable),
        check=shlex.quote(_FINDS_DEPENDENCIES),
    )
    texts = {"start.sh": start, _CONFIG_FILE: config or "", f"{folder.as_posix()}/": ""}
    if version := version_of("ensemblage"):
        # So that the run records the version that was shipped, not one that the cluster has.
        metadata = f"Metadata-Version: 2.1\nName: ensemblage\nVersion: {version}\n"
        texts[f"ensemblage-{version}.dist-info/METADATA"] = metadata
    theirs = {Path("user-files", at.relative_to(root)): file for at, file in files.items()}
    with archive.open("wb") as stream:
        with zipfile.ZipFile(stream, "w") as bundle:
            for name, text in texts.items():
                bundle.writestr(_entry(name), text)
            for place, file in sorted((dict(_our_files()) | theirs).items()):
                with bundle.open(_entry(place.as_posix()), "w", force_zip64=True) as target:
                    for block in _blocks(file):
                        target.write(block)
                        _check_size(stream.tell(), theirs)
        _check_size(stream.tell(), theirs)


def _our_files() -> Iterator[tuple[Path, Path]]:
    home = Path(__file__).parents[3]
    for package in OUR_PACKAGES:
        for file in files_in(home / package):
            yield file.relative_to(home), file


def _entry(name: str) -> zipfile.ZipInfo:
    # Undated, so that Ray recognises an upload that it already has.
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.external_attr = (0o40755 if name.endswith("/") else 0o100644) << 16
    return entry


def _blocks(file: Path) -> Iterator[bytes]:
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                yield block
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None


def _check_size(size: int, theirs: Mapping[Path, Path]) -> None:
    if size >= RAY_UPLOAD_LIMIT:
        sizes = {file: file.stat().st_size / 2**20 for file in theirs.values()}
        largest = max(sizes, key=sizes.__getitem__)
        raise ConfigError(
            f"The upload passes Ray's limit of {RAY_UPLOAD_LIMIT // 2**20} MiB: "
            f"{sum(sizes.values()):,.0f} MiB in all, {sizes[largest]:,.0f} of them in {largest}. "
            "Put the data where the cluster sees it, and name it by its absolute path there."
        )
