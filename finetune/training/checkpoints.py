"""Where and when the training loop saves its state."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from topwork.finetune.core.errors import is_disk_full
from topwork.finetune.core.events import notice
from topwork.finetune.training.records import Record

SECONDS_APART = 25
"""With a step and the writing itself, the last checkpoint is then under 30 seconds old."""
MAX_SHARE_OF_THE_TIME = 0.03
GUESSED_BYTES_A_SECOND = 5e8


@dataclass
class Checkpointer:
    folder: Path
    earlier_seconds: float = 0.0
    """Of the training that has been restored, and so not timed."""


class Checkpoint:
    """The latest state of one training, under a name made from all that defines that."""

    def __init__(self, checkpointer: Checkpointer | None, identity: object, size: int) -> None:
        self._checkpointer, self._saved_at = checkpointer, time.monotonic()
        self._name = f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.safetensors"
        self._cost = size / GUESSED_BYTES_A_SECOND

    @property
    def is_due(self) -> bool:
        return self.is_affordable and time.monotonic() > self._saved_at + SECONDS_APART

    @property
    def is_affordable(self) -> bool:
        since = time.monotonic() - self._saved_at
        return bool(self._checkpointer) and self._cost < MAX_SHARE_OF_THE_TIME * since

    def read(self) -> Record | None:
        if not (
            self._checkpointer and (record := Record.read(self._checkpointer.folder / self._name))
        ):
            return None
        self._checkpointer.earlier_seconds += record.values["seconds"]
        return record

    def write(self, record: Record) -> None:
        assert self._checkpointer
        started = time.monotonic()
        try:
            record.write(self._checkpointer.folder / self._name)
        except (OSError, SafetensorError) as error:
            if not is_disk_full(error):
                raise
            notice("The disk had no room for a checkpoint, so training went on without it.")
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started
