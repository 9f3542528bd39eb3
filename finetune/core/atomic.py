"""Files and folders that appear whole, or not at all."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from topwork.finetune.core.errors import InputError


def check_free(out: Path, *, overwrite: bool) -> None:
    if out.is_dir() or (out.exists() and not overwrite):
        raise InputError(f"{out} exists. Give another --out, or add --overwrite to replace it.")


@contextmanager
def drafted(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """Yield where to write, in `folder` or beside the file. Two writers never share a draft."""
    draft = (folder or path.parent) / f".{secrets.token_hex(4)}.partial"
    try:
        yield draft
        draft.replace(path)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with drafted(path) as draft:
        draft.write_text(text, encoding="utf-8")
