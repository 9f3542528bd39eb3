"""The first rows of an upload. They are read in a child process, like all of a client's files."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from topwork.finetune.core import sandbox
from topwork.finetune.core.atomic import write_text
from topwork.finetune.core.errors import InputError
from topwork.finetune.data import images
from topwork.finetune.data.cells import as_text, values_of
from topwork.finetune.data.readers import sources
from topwork.finetune.data.streams import Stream
from topwork.service.server import processes
from topwork.service.server.home import JobFolder
from topwork.service.server.jobs import HTTPError

ROWS_SHOWN, CHARACTERS_SHOWN = 8, 160
MAX_SECONDS = 120
_places = threading.Semaphore(4)


class Column(BaseModel):
    name: str
    cells: list[str]
    are_images: bool
    """If so, the cells are JPEG files in base64."""


class Preview(BaseModel):
    name: str
    rows: int
    columns: list[Column]
    is_folder: bool


def of(upload: JobFolder) -> Preview:
    if not (kept := upload.path / "preview.json").exists():
        if not _places.acquire(blocking=False):
            raise HTTPError(429, "The server is busy with other previews. Reload in a moment.")
        try:
            _make(upload, kept)
        finally:
            _places.release()
    return Preview.model_validate_json(kept.read_bytes())


def _make(upload: JobFolder, kept: Path) -> None:
    name = upload.order().files["data"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile("w+") as said,
        processes.start(
            "preview", name, kept, environment={"TMPDIR": scratch}, cwd=upload.input, stdout=said
        ) as child,
    ):
        try:
            child.wait(MAX_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            raise InputError(f"{name} takes too long to preview. Use topwork jobs.") from None
        if not kept.exists():
            said.seek(0)
            raise InputError(said.read().strip() or f"{name} cannot be read. Check the file.")


def _read(name: str) -> Preview:
    is_archive = name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz"))
    # Only training reads a table of labels that comes with its images.
    stream = Stream.of(sources.read(name)) if is_archive else sources.stream(name)
    first = next(stream.chunks())
    # A folder's first images are all of one class.
    step = max(1, len(first) // ROWS_SHOWN) if first.is_folder else 1
    table = first.table.take(np.arange(0, len(first), step)[:ROWS_SHOWN])
    columns = [_shown(heading, table[heading]) for heading in table.column_names]
    return Preview(name=name, rows=stream.rows, columns=columns, is_folder=first.is_folder)


def _shown(name: str, column: pa.ChunkedArray) -> Column:
    if not images.holds_images(column):
        texts = map(as_text, values_of(column))
        cells = [text[:CHARACTERS_SHOWN] + "…" * (len(text) > CHARACTERS_SHOWN) for text in texts]
        return Column(name=name, cells=cells, are_images=False)
    made = images.map_files(images.thumbnail, images.as_cells(column))
    cells = ["" if isinstance(each, images.Unreadable) else each for each in made]
    return Column(name=name, cells=cells, are_images=True)


if __name__ == "__main__":
    processes.when_orphaned(lambda: os._exit(1))
    sandbox.enter(Path.cwd(), Path(os.environ["TMPDIR"]))
    try:
        write_text(Path(sys.argv[2]), _read(sys.argv[1]).model_dump_json())
    except InputError as error:
        print(error)
