"""A table's column of image paths."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from topwork.finetune.core import sandbox
from topwork.finetune.core.errors import InputError, quoted
from topwork.finetune.data.cells import is_string, mapped, tidy_column
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.images import ENDINGS, IMAGE, cell_of

PATHS_TRIED = 50
MAX_FOLDERS_TRIED = 100


def holds_paths(column: pa.ChunkedArray) -> bool:
    if not is_string(column):
        return False
    sample = _sample(column)
    return sum(cell.lower().endswith(ENDINGS) for cell in sample) > len(sample) / 2


def root_of(examples: Examples, name: str) -> Path | None:
    """Where the paths start: beside the table, in a folder there, or in the working folder."""
    home = examples.path.parent if examples.path else Path()
    sample = [_native(cell) for cell in _sample(examples.table[name])]
    inside = sorted(entry.path for entry in os.scandir(home) if entry.is_dir())
    roots = dict.fromkeys([home, Path(), *map(Path, inside[:MAX_FOLDERS_TRIED])])
    found = {root: sum(_is_there(root / path) for path in sample) for root in roots}
    best = [root for root in roots if found[root] == max(found.values()) > 0]
    if len(best) <= 1 or best[0] in (home, Path()):
        return next(iter(best), None)
    # With train.csv beside train/ and test/, the folder of its own name is meant.
    if own := [root for root in best if examples.path and root.name == examples.path.stem]:
        return own[0]
    raise InputError(
        f'The images that "{name}" names in {examples.name} are in each of {quoted(best)}. '
        "Start the paths with the folder that is meant."
    )


@dataclass(frozen=True)
class _RootBeside:
    """Each file of a stream has its own."""

    table: Path | None

    def __call__(self, examples: Examples, name: str) -> Path | None:
        return root_of(examples, name) if examples.path == self.table else None


def as_cells(examples: Examples, name: str) -> pa.Array:
    """Addresses are never fetched: like any path that leads nowhere, they cannot be read."""
    home = examples.path.parent if examples.path else Path()
    root = examples.shown(_RootBeside(examples.path), name) or home
    paths = tidy_column(examples.table[name])
    return mapped(lambda path: cell_of(root / _native(path) if path else None), paths, IMAGE)


def groups(paths: pa.ChunkedArray, pattern: str) -> pa.Array:
    """What the pattern's groups match in each path, or the whole match if it has no group."""
    search = re.compile(pattern).search

    def group(path: str) -> str:
        match = search(_native(path))
        return "/".join(match.groups("") or [match[0]]) if match and path else ""

    return mapped(group, tidy_column(paths))


def _is_there(path: Path) -> bool:
    # os.path takes a name that is too long, or holds a null, for a file that is not there.
    return sandbox.allows(path) and os.path.isfile(path)  # noqa: PTH113


def _native(path: str) -> str:
    return path.replace("\\", "/")


def _sample(column: pa.ChunkedArray) -> list[str]:
    cells = tidy_column(column[:: len(column) // 5_000 + 1] if len(column) else column)
    filled = [cell for cell in cells.to_pylist() if cell]
    return filled[:: len(filled) // PATHS_TRIED + 1]
