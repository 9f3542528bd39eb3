"""Work that is done once in a run, and charged to every method that uses it."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class Clock:
    seconds: float = 0.0


class Cache:
    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._seconds: dict[Hashable, float] = {}
        self._used: set[Hashable] = set()

    @contextmanager
    def timing(self) -> Iterator[Clock]:
        """Time a method as if it ran alone: its own work, and what it reuses of others'."""
        clock, earlier, started = Clock(), set(self._results), time.perf_counter()
        self._used.clear()
        yield clock
        reused = sum(self._seconds[key] for key in self._used & earlier)
        clock.seconds = time.perf_counter() - started + reused

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Callers fetch what `compute` needs beforehand, so that no time is counted twice."""
        if key not in self._results:
            started = time.perf_counter()
            self._results[key] = compute()
            self._seconds[key] = time.perf_counter() - started
        self._used.add(key)
        result: T = self._results[key]
        return result

    def loaded[T](self, key: Hashable, load: Callable[[], T]) -> T:
        """Like `once`, but downloads and imports are no method's training time."""
        result = self.once(key, load)
        self._seconds[key] = 0.0
        return result
