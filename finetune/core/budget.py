"""The time that a piece of work has left."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

_seconds_downloading = 0.0


class OutOfTime(Exception):
    """The work cannot finish inside the time limit."""


@dataclass(frozen=True)
class Budget:
    soft_deadline: float = math.inf
    """When work that can stop early, such as training, should do so."""
    hard_deadline: float = math.inf
    """When any work is given up."""

    @property
    def left(self) -> float:
        """The seconds until the soft deadline."""
        return self.soft_deadline - now()

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.soft_deadline)

    def check(self, needed: float = 0.0) -> None:
        """Give up unless there are this many seconds before the hard deadline."""
        if now() + needed > self.hard_deadline:
            raise OutOfTime

    def within(self, *, soft: float = math.inf, hard: float = math.inf) -> Self:
        """A part of this budget, in seconds from now."""
        return replace(
            self,
            soft_deadline=min(self.soft_deadline, now() + min(soft, hard)),
            hard_deadline=min(self.hard_deadline, now() + hard),
        )


UNLIMITED = Budget()


def now() -> float:
    """On a clock that stands still during downloads."""
    return time.monotonic() - _seconds_downloading


@contextmanager
def downloading() -> Iterator[None]:
    global _seconds_downloading
    started = time.monotonic()
    try:
        yield
    finally:
        _seconds_downloading += time.monotonic() - started
