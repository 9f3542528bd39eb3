"""Run a process's main function, and exit without the interpreter's teardown."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from topwork.finetune.core.budget import now

_command_started: float | None = None


def start_the_clock() -> None:
    """A command's time limit counts from the start of its process, which has only computed."""
    global _command_started
    _command_started = now() - time.process_time()


def seconds_spent() -> float:
    """By the command so far. A call from Python has spent none."""
    return 0.0 if _command_started is None else now() - _command_started


def run_and_exit(main: Callable[[], int | None]) -> None:
    """Freeing PyTorch's objects one by one takes two seconds. Exit handlers still run."""
    status = 1

    @atexit.register  # Handlers run in reverse, so this one comes after those of `main`.
    def leave() -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError):
                stream.flush()
        os._exit(status)

    try:
        status = main() or 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(bool(request.code))
        raise
