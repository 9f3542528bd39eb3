"""What is said of a batch job when it ends."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from topwork.finetune.core.errors import counted
from topwork.finetune.core.events import notice
from topwork.finetune.data.cells import mask_of
from topwork.finetune.data.examples import Examples, Roles, Rows
from topwork.finetune.data.profile import IMAGES_SAMPLED, ROWS_SAMPLED, DataProfile
from topwork.finetune.data.streams import Stream
from topwork.finetune.models.pipeline import Selected, on_truncation

ROWS_NAMED = 8
MIN_ROWS_TO_COMPARE = 30
MAX_DRAWS = 16
"""Each sample that is kept pins megabytes of the heap, so not every shard gives one."""
UNSURE = "suggestion"
"""The column that holds the prediction of a row that is left for a person."""
TRUNCATED = b"truncated"


@dataclass(frozen=True)
class BatchResult:
    """A finished batch job."""

    rows: int
    unreadable: int
    unsure: int
    resumed: int
    """The rows that an earlier try had done."""
    seconds: float
    truncated: int

    def __str__(self) -> str:
        counts = {
            "could not be read": self.unreadable,
            "truncated": self.truncated,
            "left for a person": self.unsure,
            "done by an earlier try": self.resumed,
        }
        parts = [f"{count:,} {what}" for what, count in counts.items() if count]
        speed = f"{(self.rows - self.resumed) / self.seconds:,.0f} rows a second"
        return "; ".join([*parts, f"{self.seconds:,.1f} s at {speed}"])


class JobStats:
    def __init__(self, stream: Stream, roles: Roles, profile: DataProfile | None) -> None:
        self._stream, self._roles, self._profile = stream, roles, profile
        self._unreadable = self._unsure = self._resumed = self._done = self._undrawn = 0
        self._truncated = 0
        self._first_unreadable: list[Examples] = []
        self._sample: list[pa.Table] = []
        self._rng = np.random.default_rng(0)

    def add(self, examples: Examples, selected: Selected, answers: pa.Table, is_old: bool) -> None:
        is_unreadable = mask_of(answers["error"].is_valid())
        if len(named := np.flatnonzero(is_unreadable)[: max(0, ROWS_NAMED - self._unreadable)]):
            self._first_unreadable.append(examples.take(named))
        self._unreadable += int(is_unreadable.sum())
        self._truncated += int(answers.schema.metadata[TRUNCATED])
        self._resumed += len(answers) * is_old
        if UNSURE in answers.column_names:
            self._unsure += len(answers) - answers[UNSURE].null_count
        self._undrawn += len(answers)
        self._done += len(answers)
        if self._profile and (
            self._undrawn >= self._stream.rows / MAX_DRAWS or self._done == self._stream.rows
        ):
            self._draw(selected.table, np.flatnonzero(~is_unreadable))

    def _draw(self, table: pa.Table, readable: Rows) -> None:
        """These rows stand for all since the last draw."""
        wanted = IMAGES_SAMPLED if "image" in self._roles.modalities else ROWS_SAMPLED
        count, self._undrawn = round(wanted * self._undrawn / self._stream.rows), 0
        self._sample.append(table.take(self._rng.permutation(readable)[:count]))

    def summed_up(self, seconds: float) -> BatchResult:
        if self._unreadable:
            first = Examples.joined(self._first_unreadable)
            more = " and more" * (self._unreadable > len(first))
            notice(
                f"No answer for {counted(self._unreadable, 'row')} that could not be read "
                f"({first.where(np.arange(len(first)))}{more}). The error column says why."
            )
        if self._truncated:
            notice(on_truncation(self._truncated, self._stream.rows))
        if self._profile and sum(map(len, self._sample)) >= MIN_ROWS_TO_COMPARE:
            sample = pa.concat_tables(self._sample)
            if shifts := self._profile.shifts(sample, np.arange(len(sample)), self._roles):
                notice(
                    f"These rows are unlike the training rows: {'; '.join(map(str, shifts[:3]))}. "
                    "The model may do worse on them than it scored."
                )
        counts = self._stream.rows, self._unreadable, self._unsure, self._resumed
        return BatchResult(*counts, seconds, self._truncated)
