"""The folder that holds every job's files."""

import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from topwork.finetune.core import atomic
from topwork.service.server.jobs import JobRequest, Progress

ID = re.compile("[0-9a-f]{16}")
SECONDS_UPLOADS_WAIT = 24 * 3600
RUN, OUTCOME = "run", "outcome.json"


class JobFolder:
    """Each attempt writes in a folder of its own, so a worker that comes back can spoil nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.input, self.shards = path / "input", path / "shards"
        self.order_file, self.progress_file = path / "job.json", path / "progress.json"
        self.log = path / "log.txt"

    @property
    def attempts(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.path.glob("attempt-*"))

    def new_attempt(self) -> Path:
        number = max((int(each.name.split("-")[1]) for each in self.attempts), default=0) + 1
        return Path(tempfile.mkdtemp(prefix=f"attempt-{number:03}-", dir=self.path))

    def order(self) -> JobRequest:
        return JobRequest.model_validate_json(self.order_file.read_bytes())

    def progress(self) -> Progress:
        with suppress(OSError, ValueError):
            return Progress.model_validate_json(self.progress_file.read_bytes())
        return Progress(stage="starting")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class Home:
    def __init__(self, path: Path) -> None:
        self.path, self.jobs = path, path / "jobs"
        self.incoming = path / "incoming"
        """Uploads that are not jobs yet."""

    def make(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        for folder in self.incoming, self.jobs:
            folder.mkdir(exist_ok=True)

    def lock(self) -> FileLock:
        """Held to open the store and to accept a job, since there may be several servers."""
        return FileLock(self.path / ".lock")

    def job(self, name: str) -> JobFolder:
        return JobFolder(self.jobs / name)

    def forget_old_uploads(self) -> None:
        for entry in self.incoming.iterdir():
            with suppress(OSError):
                if entry.stat().st_mtime < time.time() - SECONDS_UPLOADS_WAIT:
                    atomic.remove(entry)
