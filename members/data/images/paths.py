"""A table whose column names image files."""

from pathlib import Path

from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import listed
from members.data.images.sources import SUFFIXES, ImageFiles


class ListedImages(ImageFiles):
    """Image files that a table names."""


def _path_columns(table: Table, names: list[str]) -> list[str]:
    """Those of the columns whose first values end as image files do."""
    found = []
    for name in filter(table.is_text, names):
        cells = table.text(name).drop_null()[:100].to_pylist()
        if cells and all(Path(cell).suffix.lower() in SUFFIXES for cell in cells):
            found.append(name)
    return found


def listed_images(table: Table, column: str) -> ListedImages:
    """The files that a column names, relative to the table's own folder or the working one."""
    cells = table.text(column, missing=[""]).to_pylist()
    if None in cells:
        raise InputError(
            f"{table.cell(column, cells.index(None))}, where an image's path belongs. With "
            "data.use_columns, a model takes rows without an image."
        )
    paths = [Path(cell).expanduser() for cell in cells]
    folder = base_folder(table, next(iter(cells), None))
    for row, path in enumerate(paths):
        if not (folder / path).is_file():
            raise InputError(f"{table.cell(column, row)}, but {folder / path} does not exist.")
    return ListedImages([folder / path for path in paths])


def base_folder(table: Table, first: str | None) -> Path:
    """Where the table's paths start, judging by the first: in its own folder or the working one."""
    own = table.folder or Path()
    if first is None or (own / first).is_file():
        return own
    return Path() if Path(first).is_file() else own


def only_path_column(table: Table, names: list[str], remedy: str) -> str | None:
    found = _path_columns(table, names)
    if len(found) > 1:
        raise InputError(f"{table.source} has image paths in {listed(found)}. {remedy}")
    return next(iter(found), None)
