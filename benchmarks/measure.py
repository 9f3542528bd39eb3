"""Run one command, and record what it cost and what it achieved."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from topwork.service.results import Results

HIDDEN_BF16 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
IN_FP32 = """
import contextlib, runpy, sys, torch
del sys.argv[0]
script = runpy.run_path(sys.argv[0])
if "TUNED" in script:
    script["TUNED"]["bf16"] = False
else:
    torch.autocast = lambda *args, **kwargs: contextlib.nullcontext()
script["main"]()
"""


@dataclass(frozen=True)
class Measurement:
    method: str
    seconds: float
    """The whole process, start-up included."""
    peak_gib: float
    accuracy: float
    """Or the run's own metric, where that is another."""
    rows_per_second: float | None = None
    """Over all that training needs: for Topwork, the embedding pass and the probe too."""
    rows_in_epochs: float | None = None
    """Over the epochs and their validation alone."""


@cache
def peer(
    script: Path, arguments: tuple[str | Path, ...], *, in_bf16: bool, hide_bf16: bool
) -> Measurement:
    """Emulated bf16 would cripple a peer, so without the instructions it runs tuned, in fp32."""
    launcher = [] if in_bf16 else ["-c", IN_FP32]
    seconds, peak, output = run([*launcher, script, *arguments], hide_bf16)
    report = json.loads(output.splitlines()[-1])
    speed = report["train_rows_per_s"]
    return Measurement(report["peer"], seconds, peak, report["accuracy"], speed, speed)


def topwork(arguments: Sequence[str | Path], out: Path, *, hide_bf16: bool = False) -> Measurement:
    seconds, peak, _ = run(["-m", "topwork", *arguments, "--out", out], hide_bf16)
    results = results_in(out)
    if failed := [each.error for each in results.failed.values() if not each.skipped]:
        raise SystemExit(f"Methods failed: {failed}")
    best, speeds = results.scored[results.best], []
    if best.history and len(results.methods) == 1:
        epochs = best.history["epochs"]
        rows = results.rows.train * epochs[-1]["number"]
        speeds = [rows / best.fit_seconds, rows / sum(epoch["seconds"] for epoch in epochs)]
    return Measurement(results.best, seconds, peak, best.test[results.metric].value, *speeds)


def results_in(run: Path) -> Results:
    return Results.model_validate_json((run / "results.json").read_bytes())


def run(arguments: Sequence[str | Path], hide_bf16: bool = False) -> tuple[float, float, str]:
    """Run Python with these arguments. Return its seconds, its peak GiB and its output."""
    command, environment = (
        [sys.executable, *arguments],
        os.environ | (HIDDEN_BF16 if hide_bf16 else {}),
    )
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, arguments))} failed:\n{errors.read()[-3000:]}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return seconds, peak_bytes / 2**30, output.read()
