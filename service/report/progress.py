"""Progress bars and notices, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress

from topwork.finetune.core.errors import printable
from topwork.finetune.core.events import (
    Event,
    Finished,
    Notice,
    Progress,
    Resumed,
    Started,
    listening,
)
from topwork.service.report.terminal import console
from topwork.service.wording import duration

SECONDS_BETWEEN_LOG_LINES = 30


class Display:
    """One bar at a time on a terminal; elsewhere, an occasional line."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bars: progress.Progress | None = None
        self._method = ""
        self._notices: set[str] = set()
        self._spoke_at = time.monotonic()

    def __call__(self, event: Event) -> None:
        match event:
            case Notice(text) if text not in self._notices:
                self._notices.add(text)
                self._say(f"Note: {text}", "yellow")
            case Started(method):
                self._method = f"{method}: "
            case Finished(outcome, has_failed) if outcome:
                self._say(self._method + outcome, "red" if has_failed else "dim")
            case Resumed(text):
                self._say(self._method + text, "dim")
            case Progress():
                self._advance(event)

    def close(self) -> None:
        if self._bars:
            self._bars.live.stop()
        self._bars = None

    def _advance(self, event: Progress) -> None:
        if event.done in (0, event.total):
            self.close()
        if event.done == 0 < event.total:
            self._open(event)
        elif self._bars:
            (task,) = self._bars.tasks
            self._bars.update(task.id, completed=event.done)
            is_due = time.monotonic() > self._spoke_at + SECONDS_BETWEEN_LOG_LINES
            if is_due and not (self._console.is_terminal or self._console.is_jupyter):
                left = duration((task.elapsed or 0) * (event.total / event.done - 1))
                self._say(f"{task.description} {task.percentage:.0f}%, {left} left", "dim")

    def _open(self, event: Progress) -> None:
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._bars.add_task(self._method + event.stage, total=event.total)
        if self._console.is_terminal or self._console.is_jupyter:
            self._bars.start()

    def _say(self, text: str, style: str) -> None:
        self._spoke_at = time.monotonic()
        self._console.print(printable(text), style=style, soft_wrap=not self._console.is_terminal)


@contextmanager
def showing_progress(*, quiet: bool) -> Iterator[None]:
    if quiet:
        yield
        return
    display = Display()
    try:
        with listening(display):
            yield
    finally:
        display.close()
