"""For a process that works for someone else: their data cannot lead it to other files.

It holds for the whole process, since images are read in threads.
"""

from contextlib import suppress
from pathlib import Path

_folders: list[Path] = []


def enter(*folders: Path) -> None:
    _folders[:] = [folder.resolve() for folder in folders]


def is_active() -> bool:
    return bool(_folders)


def allows(path: Path) -> bool:
    with suppress(OSError, ValueError, RuntimeError):
        return not _folders or any(map(path.resolve().is_relative_to, _folders))
    return False
