"""Images in a folder or a zip, labelled by the folders that they lie in."""

import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import pyarrow as pa

from topwork.finetune.core.errors import InputError, quoted
from topwork.finetune.core.events import notice
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.images import IMAGE, Cell, cell_of

PART_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "holdout", "testing"], "test"),
}
SYSTEM_NAMES = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"}
DOCUMENT_ENDINGS = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".pdf", ".parquet")
"""Beside the class folders, these are notes on the data. Inside one, they are reported."""

Folders = tuple[str, ...]


def walk(root: Path) -> tuple[dict[str, Path], list[str]]:
    """The files and the folders below a folder, by their paths from it."""
    files: dict[str, Path] = {}
    folders = []
    for parent, children, names in os.walk(root, onerror=_raise, followlinks=True):
        here = Path(parent)
        children[:] = [name for name in children if not is_clutter(name)]
        folders.append(shown(here.relative_to(root)))
        files |= {shown((here / n).relative_to(root)): here / n for n in names}
    return files, folders


def read_folder(name: str, files: dict[str, Path], folders: list[str]) -> Examples:
    return _examples(name, {path: cell_of(file) for path, file in files.items()}, folders)


def read_image(path: Path) -> Examples:
    return _examples(str(path), {shown(Path(path.name)): cell_of(path)}, [])


def read_zip(path: Path, members: list[zipfile.ZipInfo]) -> Examples:
    """Members are read in place. Nothing is unpacked to disk."""
    archive = cell_of(path)
    files = {member_path(m): archive | {"member": m.filename} for m in members if not m.is_dir()}
    return _examples(str(path), files, [member_path(m) for m in members if m.is_dir()])


def shown(path: Path) -> str:
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _raise(error: OSError) -> None:
    raise error


def member_path(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/")
    # Many tools write UTF-8 names without the flag that says so, and zipfile then reads cp437.
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return str(PurePosixPath(name))


def _examples(name: str, files: dict[str, Cell], folders: Iterable[str]) -> Examples:
    paths = sorted(path for path in files if not is_clutter(path))
    pictures = [path for path in paths if not _is_document(path)]
    if not pictures:
        raise InputError(
            f"{name} holds no images and no tables. Give a table, or a folder or zip of images "
            "with one folder per class."
        )
    parts_of = cache(lambda folder: PurePosixPath(folder).parts)
    parents = {path: parts_of(path.rpartition("/")[0]) for path in paths}
    wrappers, has_parts = _layout(name, {parents[path] for path in pictures})
    depth = wrappers + has_parts

    def class_of(folders: Folders) -> str | None:
        return folders[depth] if len(folders) > depth else None

    paths = [path for path in paths if class_of(parents[path]) or not _is_document(path)]
    labels = [class_of(parents[path]) for path in paths]
    named = {class_of(PurePosixPath(path).parts) for path in folders if not is_clutter(path)}
    if empty := sorted(filter(None, named - set(labels))):
        notice(f"These folders in {name} hold no images, and are not classes: {quoted(empty)}.")

    images = pa.array([files[path] for path in paths], IMAGE)
    table = pa.table({"path": paths, "image": images, "label": pa.array(labels, pa.string())})
    above = [parents[path][wrappers:depth] for path in paths]
    parts = [PART_NAMES.get(folder[0].lower()) if folder else None for folder in above]
    return Examples.of(name, table, paths, parts)


def _layout(name: str, parents: set[Folders]) -> tuple[int, bool]:
    """How many folders merely wrap the rest, and whether train/, val/ and test/ come next."""
    wrappers = 0
    while len({p[:1] for p in parents if p}) == 1 and any(len(p) > 1 for p in parents):
        parents = {p[1:] for p in parents}
        wrappers += 1
    tops = {p[0] for p in parents if p}
    parts = {top for top in tops if top.lower() in PART_NAMES}
    has_parts = len(parts) > 1 and (parts == tops or any(p[0] in parts for p in parents if p[1:]))
    if has_parts and parts != tops:
        raise InputError(
            f"{name} has the split folders {quoted(sorted(parts))} beside "
            f"{quoted(sorted(tops - parts))}. Move the latter into a split, or out of {name}."
        )
    # Folders such as seg_train and seg_test, with the same folders inside, are no classes.
    inside = [{p[1] for p in parents if p[1:] and p[0] == top} for top in tops]
    is_split_like = any(set(re.findall("[a-z]+", top.lower())) & set(PART_NAMES) for top in tops)
    if not has_parts and is_split_like and len(set.intersection(*inside)) > 1:
        raise InputError(
            f"The folders {quoted(sorted(tops))} in {name} look like splits, not classes. "
            "Call them train, val and test, or give one as the data and another as --test."
        )
    return wrappers, has_parts


def is_clutter(path: str) -> bool:
    parts = (part for part in path.split("/") if part != ".")
    return any(part.startswith(".") or part.lower() in SYSTEM_NAMES for part in parts)


def _is_document(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return name.endswith(DOCUMENT_ENDINGS) or name in ("readme", "license", "licence")
