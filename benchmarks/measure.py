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

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core import hub
from topwork.service import run_folder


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


def peer_precision(device: str) -> str:
    """Emulated bf16 would cripple a peer, so without the instructions it runs in fp32."""
    return "bf16" if Hardware.choose(device).precision == "bf16" else "fp32"


def run_peer(name: str, device: str, *arguments: str | Path) -> tuple[float, float, dict]:
    """Return its seconds, its peak GiB and its report."""
    hardware = ["--device", device, "--precision", peer_precision(device)]
    seconds, peak, output = run(["-m", f"benchmarks.peers.{name}", *arguments, *hardware])
    return seconds, peak, json.loads(output.splitlines()[-1])


@cache
def peer(name: str, device: str, *arguments: str | Path) -> Measurement:
    """Contests that ask the same of a peer share its run."""
    seconds, peak, report = run_peer(name, device, *arguments)
    speed = report["training_speed"]
    return Measurement(name, seconds, peak, report["accuracy"], speed, speed)


def topwork(arguments: Sequence[str | Path], out: Path) -> Measurement:
    seconds, peak, _ = run(["-m", "topwork", *arguments, "--out", out])
    results = run_folder.read_results(out)
    if failed := [each.error for each in results.failed.values() if not each.skipped]:
        raise SystemExit(f"Methods failed: {failed}")
    best, speeds = results.scored[results.best], []
    if best.history and len(results.methods) == 1:
        rows = results.rows.train * best.curve[-1].number
        speeds = [rows / best.fit_seconds, rows / sum(epoch.seconds for epoch in best.curve)]
    score = results.final_test[results.metric].value
    return Measurement(results.best, seconds, peak, score, *speeds)


def run(arguments: Sequence[str | Path]) -> tuple[float, float, str]:
    """Run Python with these arguments. Return its seconds, its peak GiB and its output."""
    hub.cap_timeout()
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
