"""Child processes that cannot outlive their parent, even one that is killed."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

SECRETS = ("TOPWORK_TOKEN", "TOPWORK_DATABASE_URL")


def start(
    module: str, *arguments: object, environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module of this package. With -P, nothing is imported from its working folder."""
    inherited = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, arguments)],
        stdin=subprocess.PIPE,
        env=inherited | dict(environment),
        **options,
    )


def when_orphaned(leave: Callable[[], object]) -> None:
    """The parent holds the other end of standard input, which closes however it ends."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        leave()

    threading.Thread(target=wait, daemon=True).start()
