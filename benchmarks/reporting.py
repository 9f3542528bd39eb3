"""The share of a run that its findings and report take. The arguments are those of compare."""

import sys
import time
from collections.abc import Callable
from pkgutil import resolve_name
from unittest.mock import patch

from topwork.service import cli

STEPS = [
    "topwork.finetune.data.profile.DataProfile.of",
    "topwork.service.evaluation.findings.diagnose",
    "topwork.service.evaluation.report_samples.write",
    "topwork.service.report.writing.finish",
]


def main() -> None:
    started, seconds = time.perf_counter(), dict.fromkeys(STEPS, 0.0)

    def timed(name: str, step: Callable[..., object]) -> Callable[..., object]:
        def run(*arguments: object) -> object:
            before = time.perf_counter()
            result = step(*arguments)
            seconds[name] += time.perf_counter() - before
            return result

        return run

    for name in STEPS:
        patch(name, timed(name, resolve_name(name))).start()
    if status := cli.main(["compare", *sys.argv[1:]]):
        raise SystemExit(status)
    whole, added = time.perf_counter() - started, sum(seconds.values())
    print(*(f"{each:6.1f} s  {name}" for name, each in seconds.items()), sep="\n")
    print(f"{added:.1f} s of {whole:.0f} s: {added / (whole - added):.1%} more than without them")


if __name__ == "__main__":
    main()
