"""The time that a piece of work has left. Without a time limit, it is endless."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class OutOfTime(Exception):
    """The work cannot finish inside the time limit."""


class Ends(NamedTuple):
    wrap_up: float
    """When work that can stop early, such as training, should do so."""
    stop: float
    """When any work is given up."""


_ends = ContextVar("ends", default=Ends(math.inf, math.inf))  # noqa: B039 - It is immutable.
_started: ContextVar[float | None] = ContextVar("started", default=None)
_seconds_paused = ContextVar("seconds_paused", default=0.0)


def now() -> float:
    """On a clock that stands still during downloads."""
    return time.monotonic() - _seconds_paused.get()


def left() -> float:
    """The seconds until it is time to wrap up."""
    return _ends.get().wrap_up - now()


def is_set() -> bool:
    return math.isfinite(_ends.get().wrap_up)


def check(needed: float = 0.0) -> None:
    """Give up unless there are this many seconds before the stop."""
    if now() + needed > _ends.get().stop:
        raise OutOfTime


def within(seconds: float, wrap_up: float = math.inf) -> AbstractContextManager[None]:
    """Stop after `seconds`, and wrap up by `wrap_up`, unless an outer limit comes first."""
    outer, start = _ends.get(), now()
    own = Ends(min(outer.wrap_up, start + min(wrap_up, seconds)), min(outer.stop, start + seconds))
    return _set(_ends, own)


def wrapping_up(seconds: float) -> AbstractContextManager[None]:
    return within(math.inf, wrap_up=seconds)


def without_a_stop() -> AbstractContextManager[None]:
    return _set(_ends, _ends.get()._replace(stop=math.inf))


def spent() -> float:
    """The seconds of its limit that a job has used before it begins, as in starting a process."""
    started = _started.get()
    return 0.0 if started is None else now() - started


def having_spent(seconds: float) -> AbstractContextManager[None]:
    return _set(_started, now() - seconds)


@contextmanager
def paused() -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        _seconds_paused.set(_seconds_paused.get() + time.monotonic() - started)


@contextmanager
def _set[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
