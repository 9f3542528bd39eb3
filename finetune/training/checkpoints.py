"""Where and when the training loop saves its state. Outside `kept_in`, it never does."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from topwork.finetune.errors import is_disk_full
from topwork.finetune.events import notice
from topwork.finetune.records import Record

SECONDS_APART = 25
"""With a step and the writing itself, the last checkpoint is then under 30 seconds old."""
MOST_SHARE_OF_THE_TIME = 0.03
GUESSED_BYTES_A_SECOND = 5e8


@dataclass
class Keeper:
    folder: Path
    earlier_seconds: float = 0.0
    """Of the training that has been restored, and so not timed."""


_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)


@contextmanager
def kept_in(folder: Path) -> Iterator[Keeper]:
    token = _keeper.set(keeper := Keeper(folder))
    try:
        yield keeper
    finally:
        _keeper.reset(token)


class Checkpoint:
    """The latest state of one training, under a name made from all that defines that."""

    def __init__(self, identity: object, size: int) -> None:
        self._keeper, self._saved_at = _keeper.get(), time.monotonic()
        self._name = f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.safetensors"
        self._cost = size / GUESSED_BYTES_A_SECOND

    @property
    def is_due(self) -> bool:
        return self.is_affordable and time.monotonic() > self._saved_at + SECONDS_APART

    @property
    def is_affordable(self) -> bool:
        since = time.monotonic() - self._saved_at
        return bool(self._keeper) and self._cost < MOST_SHARE_OF_THE_TIME * since

    def read(self) -> Record | None:
        if not (self._keeper and (record := Record.read(self._keeper.folder / self._name))):
            return None
        self._keeper.earlier_seconds += record.values["seconds"]
        return record

    def write(self, record: Record) -> None:
        assert self._keeper
        started = time.monotonic()
        try:
            record.write(self._keeper.folder / self._name)
        except (OSError, SafetensorError) as error:
            if not is_disk_full(error):
                raise
            notice("The disk had no room for a checkpoint, so training went on without it.")
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started
