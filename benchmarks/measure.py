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

WITHOUT_BF16 = """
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
    seconds: float
    """The whole process, start-up included."""
    peak_gib: float
    accuracy: float
    rows_per_second: float | None


@cache
def peer(script: Path, arguments: tuple[str | Path, ...], *, bf16: bool) -> Measurement:
    """Emulated bf16 would cripple a peer, so without the instructions it runs tuned, in fp32."""
    launcher = [] if bf16 else ["-c", WITHOUT_BF16]
    seconds, peak, output = _run([*launcher, script, *arguments])
    report = json.loads(output.splitlines()[-1])
    return Measurement(seconds, peak, report["accuracy"], report["train_rows_per_s"])


def topwork(arguments: Sequence[str | Path]) -> Measurement:
    """Rows a second count everything that the method needs: the probe, and validation too."""
    with tempfile.TemporaryDirectory() as out:
        seconds, peak, _ = _run(["-m", "topwork", *arguments, "--out", out])
        results = json.loads(Path(out, "results.json").read_text())
    best = results["methods"][results["best"]]
    speed = None
    if best["history"] and len(results["methods"]) == 1:
        epochs = best["history"]["epochs"][-1]["number"]
        speed = results["rows"]["train"] * epochs / best["fit_seconds"]
    return Measurement(seconds, peak, best["test"]["accuracy"]["value"], speed)


def _run(arguments: Sequence[str | Path]) -> tuple[float, float, str]:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, arguments))} failed:\n{errors.read()[-3000:]}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return seconds, peak_bytes / 2**30, output.read()
