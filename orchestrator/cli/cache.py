"""`ensemblage cache`."""

from pathlib import Path
from typing import Annotated

import typer

from members.data.settings import default_cache_folder

# Only what can be made again without a download. The folder may hold the user's files too.
_OTHER_FOLDERS = {"decoded": "decoded images", "features": "backbone features"}


def cache(
    folder: Annotated[
        Path | None, typer.Argument(help="A run's data.cache, if it had one.", show_default=False)
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete it. The next run encodes its data anew.")
    ] = False,
) -> None:
    """List this machine's encoded data, decoded images and backbone features, or delete them."""
    from analysis.io.text import printable_lines
    from members.data.store import Store, size_text
    from members.data.store_folders import STORES_DIR, is_store, remove_unless_locked

    folder = (folder or default_cache_folder()).expanduser()
    total = 0
    for path in filter(is_store, sorted((folder / STORES_DIR).glob("*"))):
        store, size = Store.open(path), _size(list(path.iterdir()))
        source = "unfinished" if store is None else store.manifest["source"]
        if clear and not remove_unless_locked(path):
            source, size = "kept, as it is being written", 0
        print(printable_lines(f"{size_text(size):>11}  {STORES_DIR}/{path.name}  {source}"))
        total += size
    for name, meaning in _OTHER_FOLDERS.items():
        files = list((folder / name).glob("[0-9a-f]" * 32 + ".*"))
        if not files:
            continue
        size = _size(files)
        for file in files if clear else ():
            file.unlink(missing_ok=True)
        print(f"{size_text(size):>11}  {name}/  {meaning}")
        total += size
    print(printable_lines(f"{'Freed ' if clear else ''}{size_text(total)} in {folder}"))


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)
