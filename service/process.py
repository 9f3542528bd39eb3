"""Run a process's main function, and exit without the interpreter's teardown."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress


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
