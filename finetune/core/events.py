"""How the library reports progress without printing: it emits events to whoever listens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class Event:
    """Something that happened during a job."""


@dataclass(frozen=True)
class Notice(Event):
    """Something that the user should know about their data or results."""

    text: str


@dataclass(frozen=True)
class Progress(Event):
    stage: str
    done: int
    total: int


@dataclass(frozen=True)
class Started(Event):
    method: str


@dataclass(frozen=True)
class Finished(Event):
    """Of the method that was last started."""

    outcome: str | None
    has_failed: bool
    figures: Mapping[str, float]


@dataclass(frozen=True)
class Evaluated(Event):
    """Training has been judged on the validation rows."""

    step: int
    figures: Mapping[str, float]


@dataclass(frozen=True)
class Resumed(Event):
    """What became of an earlier try. Unlike a notice, it is no part of the results."""

    text: str


Listener = Callable[[Event], None]
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with _listeners.set((*_listeners.get(), listener)):
        yield


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    notices: list[str] = []

    def collect(event: Event) -> None:
        if isinstance(event, Notice) and event.text not in notices:
            notices.append(event.text)

    with listening(collect):
        yield notices


@contextmanager
def without_notices() -> Iterator[None]:
    """For work that goes over the same rows again."""
    listeners = _listeners.get()

    def pass_on(event: Event) -> None:
        for listener in () if isinstance(event, Notice) else listeners:
            listener(event)

    with _listeners.set((pass_on,)):
        yield


def emit(event: Event) -> None:
    for listener in _listeners.get():
        listener(event)


def notice(text: str) -> None:
    emit(Notice(text))


@contextmanager
def stage(name: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield a function to call after each of `total` steps. The stage may end early."""
    done = 0

    def advance(steps: int = 1) -> None:
        nonlocal done
        done += steps
        emit(Progress(name, done, total))

    emit(Progress(name, 0, total))
    try:
        yield advance
    finally:
        emit(Progress(name, total, total))


def tracked[T](name: str, items: Sequence[T]) -> Iterator[T]:
    with stage(name, len(items)) as advance:
        for item in items:
            yield item
            advance()
