"""A worker's process: it takes jobs from the queue, one at a time, and runs each in a child."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from dbos import DBOS, DBOSPortableJSONSerializer
from sqlalchemy.exc import DBAPIError

from topwork.finetune.core.errors import first_line
from topwork.service.server import logs, processes
from topwork.service.server.home import OUTCOME, JobFolder
from topwork.service.server.jobs import Outcome
from topwork.service.server.settings import Site
from topwork.service.server.store import APPLICATION, FORMAT, Store

SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_BETWEEN_BEATS = 1.0
log = logging.getLogger("topwork.worker")


class Worker:
    def __init__(self, name: str, site: Site, device: str, scratch: str) -> None:
        self._name, self._device, self._store = name, device, Store(site)
        self._patience, self._scratch = site.takeover_seconds, scratch
        self._child: subprocess.Popen[bytes] | None = None
        self._leaving = threading.Lock()
        self._last_heard: dict[tuple[str, int], float] = {}

    def work(self) -> NoReturn:
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        processes.when_orphaned(self._leave)
        try:
            self._store.enrol(self._name)
            self._launch()
            log.info("worker ready", extra={"worker": self._name, "device": self._device})
            while self._keep_watch() and not stop.wait(SECONDS_BETWEEN_BEATS):
                pass
        except Exception:
            log.exception("worker failed")
        finally:
            self._leave()

    def _launch(self) -> None:
        DBOS(
            config={
                "name": APPLICATION,
                "system_database_url": self._store.url,
                "application_version": str(FORMAT),
                "executor_id": self._name,
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
            }
        )

        @DBOS.workflow(name="job")
        def job() -> dict[str, Any]:
            name = DBOS.workflow_id
            assert name
            # DBOS records a step only for the worker that still owns the job.
            outcome = DBOS.run_step({"name": "attempt"}, self._attempt, name)
            _tidy(self._store.home.job(name), outcome)
            log.info("job ended", extra={"job": name, "error": outcome["error"]})
            return outcome

        @DBOS.workflow(name="help")
        def help_with(name: str, attempt: str) -> None:
            DBOS.run_step({"name": "help"}, self._help, name, attempt)

        DBOS.launch()

    def _keep_watch(self) -> bool:
        """Show a sign of life, and queue the jobs of the dead again. False if taken for dead."""
        try:
            if not self._store.beat(self._name):
                return False
            now, beats = time.monotonic(), self._store.workers().items()
            self._last_heard = {beat: self._last_heard.get(beat, now) for beat in beats}
            since = now - self._patience
            if silent := [name for (name, _), at in self._last_heard.items() if at < since]:
                self._store.dismiss(silent)
            if dead := self._store.busy_workers() - self._store.workers().keys():
                log.warning("taking over", extra={"workers": sorted(dead)})
                DBOS.recover_workflows(list(dead))
        except DBAPIError as error:
            self._last_heard.clear()  # The others could not be heard either.
            log.warning("database out of reach", extra={"cause": first_line(error)})
        return True

    def _attempt(self, name: str) -> dict[str, Any]:
        folder, workers = self._store.home.job(name), len(self._store.workers())
        attempt = folder.new_attempt()
        log.info("job started", extra={"job": name, "worker": self._name, "attempt": attempt.name})
        helpers = workers - 1 if folder.order().kind == "predict" else 0
        status = self._run(name, attempt, "lead" if helpers else "alone", helpers)
        try:
            outcome = Outcome.model_validate_json((attempt / OUTCOME).read_bytes())
        except OSError:
            outcome = Outcome(error=_death(status))
        return outcome.model_dump() | {"attempt": attempt.name}

    def _help(self, name: str, attempt: str) -> None:
        if self._is_wanted(name):
            self._run(name, self._store.home.job(name).path / attempt, "help")

    def _run(self, name: str, attempt: Path, part: str, helpers: int = 0) -> int:
        """Until the child ends, or the job is no longer running. Return the exit status."""
        folder = self._store.home.job(name)
        Path(self._scratch).mkdir(0o700, exist_ok=True)  # Systems sweep idle temporary folders.
        for number in range(helpers):
            self._store.enqueue("help", f"{name}-{attempt.name}-{number}", name, attempt.name)
        with (
            tempfile.TemporaryDirectory(dir=self._scratch) as scratch,
            folder.log.open("ab") as output,
        ):
            with self._leaving:
                self._child = child = processes.start(
                    "child",
                    *(attempt, self._device, part),
                    environment={"TMPDIR": scratch, "PYTHONUNBUFFERED": "1", "COLUMNS": "100"},
                    cwd=folder.input,
                    stdout=output,
                    stderr=output,
                )
            while child.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(SECONDS_BETWEEN_LOOKS)
                if not self._is_wanted(name):
                    child.kill()
        with self._leaving:  # A child that was stopped with its worker has not failed.
            return child.returncode

    def _is_wanted(self, name: str) -> bool:
        with suppress(DBAPIError):
            return self._store.status(name) == "running"
        return True

    def _leave(self) -> NoReturn:
        """Its job stays in the queue, and another worker goes on with it."""
        self._leaving.acquire()
        if self._child:
            self._child.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)
        with suppress(DBAPIError):
            self._store.dismiss([self._name])
        os._exit(0)


def _tidy(folder: JobFolder, outcome: dict[str, Any]) -> None:
    """What a failed job has done is kept for a retry."""
    if not outcome["error"]:
        others = [each for each in folder.attempts if each.name != outcome["attempt"]]
        for path in *others, folder.shards:
            shutil.rmtree(path, ignore_errors=True)


def _death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The job's process was killed (SIGKILL), as when the machine runs out of memory."
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"The job's process crashed ({how}). Its log may say why."


if __name__ == "__main__":
    logs.as_json()
    name, home, device, patience, scratch = sys.argv[1:]
    url = os.environ["TOPWORK_DATABASE_URL"]
    Worker(name, Site(Path(home), url, takeover_seconds=float(patience)), device, scratch).work()
