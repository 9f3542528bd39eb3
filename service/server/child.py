"""A job's own process. It works in the job's input folder, and can read no other of a client's."""

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from topwork.finetune.core import events, sandbox
from topwork.finetune.core.atomic import write_text
from topwork.finetune.core.errors import (
    TO_USE_LESS_MEMORY,
    InputError,
    NothingTrained,
    counted,
    first_line,
    is_disk_full,
)
from topwork.service import loading
from topwork.service.process import run_and_exit
from topwork.service.report.progress import showing_progress
from topwork.service.server import processes
from topwork.service.server.home import OUTCOME, RUN, JobFolder
from topwork.service.server.jobs import Outcome, PredictOptions, Progress

NICENESS = 10
"""The server then answers promptly while a job has every core."""
SECONDS_BETWEEN_REPORTS = 0.5


def main(attempt: Path, device: Any, part: str) -> None:
    """A batch job's `part` is to run "alone", to "lead" other workers, or to "help" the leader."""
    processes.when_orphaned(lambda: os._exit(1))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Its worker decides what a stop means for it.
    os.nice(NICENESS)
    folder = JobFolder(attempt.parent)
    sandbox.enter(folder.input, Path(os.environ["TMPDIR"]))
    if part == "help":
        _predict(folder, attempt, device, part)
        return
    folder.progress_file.unlink(missing_ok=True)
    try:
        with events.listening(Reporter(folder.progress_file)):
            work = _predict if folder.order().kind == "predict" else _train
            outcome = Outcome(summary=work(folder, attempt, device, part))
    except Exception as error:  # noqa: BLE001 - It is recorded as the job's reason.
        outcome = Outcome(error=_explained(error))
        print(f"The job failed: {outcome.error}")
    write_text(attempt / OUTCOME, outcome.model_dump_json())


class Reporter:
    def __init__(self, file: Path) -> None:
        self._file, self._method, self._due = file, "", 0.0

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Started(method):
                self._method = f"{method}: "
                self._write(Progress(stage=method))
            case events.Progress(stage, done, total) if time.monotonic() > self._due:
                self._write(Progress(stage=self._method + stage, done=done, total=total))

    def _write(self, progress: Progress) -> None:
        self._due = time.monotonic() + SECONDS_BETWEEN_REPORTS
        write_text(self._file, progress.model_dump_json())


def _train(folder: JobFolder, attempt: Path, device: Any, part: str) -> list[str]:
    from topwork.service import api

    order = folder.order()
    _inherit(folder, attempt)
    arguments: dict[str, Any] = order.options | order.files | {"device": device}
    with showing_progress(quiet=False):
        run = api.compare(**arguments, out=attempt / RUN, overwrite=True, quiet=True)
    print(*run.verdict, sep="\n")
    return run.verdict


def _inherit(folder: JobFolder, attempt: Path) -> None:
    """Go on from an earlier attempt. It is copied, since its worker may yet come back."""
    earlier = [each / RUN for each in folder.attempts if each < attempt and (each / RUN).is_dir()]
    if earlier:
        copy = Path(tempfile.mkdtemp(dir=attempt))
        with suppress(OSError):  # What is missing is done again.
            shutil.copytree(earlier[-1], copy, dirs_exist_ok=True)
        copy.rename(attempt / RUN)


def _predict(folder: JobFolder, attempt: Path, device: Any, part: str) -> list[str]:
    from topwork.finetune.data.readers import sources
    from topwork.service.batch.job import Job
    from topwork.service.batch.predicting import predicting

    order = folder.order()
    options = PredictOptions.model_validate(order.options)
    model = loading.load(
        folder.path.parents[1] / str(order.model_folder),
        device="auto" if options.precision == "int8" else device,
        precision=options.precision,
    )
    wanted = options.model_dump(include={"probabilities", "top_k", "min_confidence"})
    work = predicting(model, **wanted)
    with showing_progress(quiet=part == "help"), events.collecting_notices() as notices:
        started = time.perf_counter()
        rows = sources.stream(order.files["data"], model.roles.inputs, options.encoding)
        job = Job(work, rows, options.keep)
        if part != "alone":
            taken = job.take_shards(folder.shards, claims=attempt / "claims")
            print(f"This worker, process {os.getpid()}, took {counted(taken, 'shard')}.")
        if part == "help":
            return []
        done = job.to_file(attempt / f"predictions.{options.format}", shared=folder.shards)
    shutil.rmtree(attempt / "claims", ignore_errors=True)
    done = replace(done, resumed=0, seconds=time.perf_counter() - started)
    print(summary := f"Labelled {counted(done.rows, 'row')} with {model.method} ({done}).")
    return [summary, *notices]


def _explained(error: Exception) -> str:
    if isinstance(error, InputError | NothingTrained):
        return str(error)
    if isinstance(error, MemoryError):
        return f"The job ran out of memory. {TO_USE_LESS_MEMORY}."
    if is_disk_full(error):
        return "The server's disk is full. Make room, and retry the job."
    traceback.print_exception(error)
    return f"{type(error).__name__}: {first_line(error)}."


if __name__ == "__main__":
    run_and_exit(lambda: main(Path(sys.argv[1]), *sys.argv[2:]))
