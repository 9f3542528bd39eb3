"""Compressed files and archives, unpacked within a limit and only into a folder of our own."""

import atexit
import bz2
import gzip
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from topwork.finetune.core.errors import InputError
from topwork.finetune.data.readers.files import File
from topwork.finetune.data.readers.image_folders import member_path

OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
FAULTS = (EOFError, lzma.LZMAError, zlib.error, tarfile.TarError, zipfile.BadZipFile)
ALWAYS_UNPACKED = 2**28
MAX_EXPANSION = 200
"""Real tables shrink some five to fifty times."""
MAX_UNPACKED = 2**35


def check_size(file: File, unpacked: int) -> None:
    limit = min(max(ALWAYS_UNPACKED, MAX_EXPANSION * file.path.stat().st_size), MAX_UNPACKED)
    if unpacked > limit:
        raise InputError(
            f"{file.name} unpacks to over {limit >> 20:,} MiB, the limit for an archive of its "
            "size. If that is right, unpack it yourself."
        )


def zip_members(file: File) -> list[zipfile.ZipInfo]:
    """Of a zip that is within the limit."""
    with zipfile.ZipFile(file.path) as archive:
        check_size(file, sum(member.file_size for member in archive.infolist()))
        return archive.infolist()


def decompressed(file: File) -> File:
    ending = file.path.suffix.lower()
    copy = _scratch() / (file.path.stem + (".tar" if ending == ".tgz" else ""))
    with OPENERS[ending](file.path) as stream, copy.open("wb") as out:
        while chunk := stream.read(2**22):
            check_size(file, out.tell() + len(chunk))
            out.write(chunk)
    return replace(file, path=copy)


def unpacked(file: File) -> File:
    """Only plain files are written: no links, and nothing whose name leads elsewhere."""
    folder = _scratch()
    for name, stream in _zipped(file) if file.path.suffix.lower() == ".zip" else _tarred(file):
        if not (target := folder / name).resolve().is_relative_to(folder):
            raise InputError(f'{file.name} holds "{name}", which lies outside it. Make it again.')
        target.parent.mkdir(parents=True, exist_ok=True)
        with stream, target.open("wb") as out:
            shutil.copyfileobj(stream, out)
    return replace(file, path=folder)


def _zipped(file: File) -> Iterator[tuple[str, Any]]:
    members = [member for member in zip_members(file) if not member.is_dir()]
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{file.name} needs a password. Unpack it yourself.")
    with zipfile.ZipFile(file.path) as archive:
        yield from ((member_path(member), archive.open(member)) for member in members)


def _tarred(file: File) -> Iterator[tuple[str, Any]]:
    with tarfile.open(file.path, "r:") as archive:
        members = [member for member in archive if member.isfile()]
        check_size(file, sum(member.size for member in members))
        yield from ((member.name, archive.extractfile(member)) for member in members)


def _scratch() -> Path:
    """It lasts as long as the process, since unpacked images are read when they are needed."""
    folder = tempfile.mkdtemp(prefix="topwork-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).resolve()
