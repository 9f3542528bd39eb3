"""Run Topwork and a peer script in turn, and print how they compare."""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks import converted, generated, measure
from benchmarks.contests import ON_GENERATED_DATA, ON_REAL_DATA, TIMM, Contest
from benchmarks.measure import Measurement
from topwork.finetune.backbones.hardware import Hardware

CONTESTS = ON_REAL_DATA | ON_GENERATED_DATA


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder of the peer scripts")
    parser.add_argument("data", type=Path, nargs="?", help="without it, rows are generated")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=CONTESTS, metavar="CONTEST")
    parser.add_argument("--seeds", type=int, default=1, help="how many runs each side gets")
    parser.add_argument("--every", type=int, default=1, help="keep one row in this many")
    parser.add_argument("--keep", type=Path, help="a new folder for the data and Topwork's runs")
    arguments = parser.parse_args()
    names = arguments.only or list(ON_REAL_DATA if arguments.data else ON_GENERATED_DATA)
    if not arguments.data and set(names) & set(ON_REAL_DATA):
        parser.error("these contests need the data folder")

    print(f"{'':26}{'seconds':>9}{'rows/s':>9}{'in epochs':>11}{'accuracy':>10}{'peak GiB':>10}")
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.keep:
            arguments.keep.mkdir(parents=True)
        for name in names:
            _hold(name, CONTESTS[name], arguments, arguments.keep or Path(temporary))


def _hold(name: str, contest: Contest, arguments: argparse.Namespace, scratch: Path) -> None:
    data = converted.folder_of(contest.data, arguments.data, scratch, arguments.every)
    command, *options = contest.ours.split()
    device = ["--device", arguments.device]
    ours = [command, *converted.as_arguments(data), *options, *device]
    theirs = [data, *contest.theirs.split(), *device]
    if backbone := contest.backbone:
        prefix = ""
        if backbone in generated.BACKBONES:
            generated.write_backbone(backbone, scratch / backbone)
            backbone, prefix = str(scratch / backbone), "local-dir:" * (contest.script == TIMM)
        ours += ["--backbone", backbone]
        theirs += ["--model", prefix + backbone]

    print(name, flush=True)
    script, hide_bf16 = arguments.peers / contest.script, contest.hides_bf16
    in_bf16 = Hardware.choose(arguments.device).precision == "bf16" and not hide_bf16
    runs, peers = [], []
    for seed in map(str, range(arguments.seeds)):
        out = scratch / "runs" / f"{name}-{seed}"
        runs.append(measure.topwork([*ours, "--seed", seed], out, hide_bf16=hide_bf16))
        _show(f"Topwork, {runs[-1].method}", runs[-1])
        seeded = (*theirs, "--seed", seed)
        peers.append(measure.peer(script, seeded, in_bf16=in_bf16, hide_bf16=hide_bf16))
        _show(peers[-1].method, peers[-1])
    _conclude(contest, runs, peers)


def _show(side: str, run: Measurement) -> None:
    overall, in_epochs = (
        f"{speed:,.1f}" if speed else "" for speed in (run.rows_per_second, run.rows_in_epochs)
    )
    print(
        f"  {side:24}{run.seconds:9.1f}{overall:>9}{in_epochs:>11}"
        f"{run.accuracy:10.2%}{run.peak_gib:10.2f}",
        flush=True,
    )


def _conclude(contest: Contest, runs: list[Measurement], peers: list[Measurement]) -> None:
    def means(field: str) -> tuple[float, ...]:
        return tuple(mean(getattr(run, field) for run in side) for side in (runs, peers))

    if contest.measure == "whole process":
        ours, theirs = means("seconds")
        ratio = theirs / ours
    else:
        ours, theirs = means("rows_per_second")
        ratio = ours / theirs
    ours, theirs = means("accuracy")
    gap = 100 * (ours - theirs)
    print(
        f"  {ratio:.2f} times as fast ({contest.measure}; the goal is {contest.goal:g}), "
        f"{gap:+.2f} points",
        flush=True,
    )


if __name__ == "__main__":
    main()
