"""A client's files, from their arrival until they are a job's."""

import hashlib
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import BinaryIO

from topwork.finetune.core.errors import InputError, listed
from topwork.finetune.data.readers import sources
from topwork.service.server.home import ID, Home, JobFolder
from topwork.service.server.jobs import HTTPError, JobRequest

Files = Mapping[str, tuple[str, BinaryIO]]
"""For data, and for any test and so on: the client's name for it, and its contents."""
LONGEST_FILE_NAME = 200
RESERVED = '#*?[]:~"<>|'


def save(home: Home, files: Files) -> JobFolder:
    home.forget_old_uploads()
    upload, digest, names = new_folder(home), hashlib.sha256(), dict[str, str]()
    with removed_on_failure(upload):
        upload.input.mkdir(parents=True)
        for part, (given, stream) in files.items():
            name = _safe_name(given)
            while name.lower() in map(str.lower, names.values()):
                name = f"{part}-{name}"
            names[part] = name
            with (upload.input / name).open("xb+") as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                digest.update(hashlib.file_digest(copy, "sha256").digest())
        order = JobRequest(kind="compare", files=names, options={}, fingerprint=digest.hexdigest())
        upload.order_file.write_text(order.model_dump_json(), encoding="utf-8")
    return upload


def find(home: Home, name: str) -> JobFolder:
    upload = JobFolder(home.incoming / name)
    if not (ID.fullmatch(name) and upload.order_file.is_file()):
        raise HTTPError(404, "This upload has been started, or has expired. Upload it again.")
    return upload


def new_folder(home: Home) -> JobFolder:
    return JobFolder(home.incoming / secrets.token_hex(8))


@contextmanager
def removed_on_failure(upload: JobFolder) -> Iterator[None]:
    try:
        yield
    except BaseException:
        upload.remove()
        raise


def _safe_name(given: str) -> str:
    """With nothing that a reader takes for a folder, a pattern, a sheet or an address."""
    name = PurePosixPath(given.replace("\\", "/")).name
    name = "".join(each if each.isprintable() and each not in RESERVED else "_" for each in name)
    name = name.encode()[-LONGEST_FILE_NAME:].decode(errors="ignore").lstrip(". -")
    if not name.lower().endswith(sources.ENDINGS):
        raise InputError(
            f'"{name}" is not a kind of file that can be read. Its name must end in one of: '
            f"{listed(sources.ENDINGS, 18)}."
        )
    return name
