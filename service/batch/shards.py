"""The answers that a job has finished, kept beside its output until that is whole."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout

from topwork.finetune.core.atomic import drafted
from topwork.finetune.core.errors import InputError
from topwork.finetune.data import images
from topwork.finetune.models.pipeline import Selected

ENDING = ".arrow"


class Shards:
    """Each is named by its number and by a hash of all that its answers depend on."""

    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self._identity = folder, identity
        self._earlier = {path.name.partition("-")[0]: path for path in folder.glob(f"*{ENDING}")}
        self.stale = 0
        """How many of an earlier job's were for other rows, another model or other options."""

    def path_for(self, number: int, selected: Selected) -> Path:
        digest = hashlib.sha256(repr((self._identity, sorted(selected.errors.items()))).encode())
        for column in selected.table.columns:
            digest.update(_contents(column))
        path = self.folder / f"{number}-{digest.hexdigest()[:32]}{ENDING}"
        if (earlier := self._earlier.pop(str(number), path)) != path:
            earlier.unlink(missing_ok=True)
            self.stale += 1
        return path

    def read(self, path: Path) -> pa.Table | None:
        # A power cut can leave a file that has its name but not its contents.
        with suppress(OSError, pa.ArrowException), pa.OSFile(str(path)) as file:
            return pa.ipc.open_file(file).read_all()
        return None

    def write(self, path: Path, answers: pa.Table) -> None:
        with (
            drafted(path) as draft,
            pa.OSFile(str(draft), "wb") as file,
            pa.ipc.new_file(file, answers.schema) as out,
        ):
            out.write_table(answers)


@contextmanager
def kept_beside(out: Path, identity: str) -> Iterator[Shards]:
    """They are removed once the job has succeeded, or if there are none."""
    folder = out.with_name(f".{out.name}.shards")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another job is writing {out}. Wait, or give another --out.") from None
    for draft in folder.glob("*.partial"):  # Of a job that was killed.
        draft.unlink()
    is_done = False
    try:
        yield Shards(folder, identity)
        is_done = True
    finally:
        if is_done or not any(folder.glob(f"*{ENDING}")):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def claim(claims: Path, number: int) -> bool:
    """Whether this is the first of several processes to ask for a shard."""
    claims.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (claims / str(number)).mkdir()
        return True
    return False


def _contents(column: pa.ChunkedArray) -> bytes:
    if column.type == images.IMAGE:  # The files may have changed under their names.
        return repr(images.checksums(column)).encode()
    return bytes(pa.record_batch({"": column.combine_chunks()}).serialize())
