"""Run Topwork and a peer script in turn, and print how they compare."""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks import converted, generated, measure
from benchmarks.contests import IMAGES, ON_GENERATED_DATA, ON_REAL_DATA, Contest
from benchmarks.measure import Measurement

CONTESTS = ON_REAL_DATA | ON_GENERATED_DATA


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
            _compare(name, CONTESTS[name], arguments, arguments.keep or Path(temporary))


def _compare(name: str, contest: Contest, arguments: argparse.Namespace, scratch: Path) -> None:
    data = converted.folder_of(contest.data, arguments.data, scratch, arguments.every, contest.rows)
    command, *options = contest.ours.split()
    ours = [command, *converted.as_arguments(data), *options, "--device", arguments.device]
    theirs = [data, *contest.theirs.split()]
    if backbone := contest.backbone:
        prefix = ""
        if backbone in generated.BACKBONES:
            generated.write_backbone(backbone, scratch / backbone)
            backbone, prefix = str(scratch / backbone), "local-dir:" * (contest.peer == IMAGES)
        ours += ["--backbone", backbone]
        theirs += ["--model", prefix + backbone]

    print(name, flush=True)
    runs, peers = [], []
    for seed in map(str, range(arguments.seeds)):
        out = scratch / "runs" / f"{name}-{seed}"
        runs.append(measure.topwork([*ours, "--seed", seed], out))
        _show(f"Topwork, {runs[-1].method}", runs[-1])
        peers.append(measure.peer(contest.peer, arguments.device, *theirs, "--seed", seed))
        _show(peers[-1].method, peers[-1])
    _conclude(runs, peers)


def _show(side: str, run: Measurement) -> None:
    overall, in_epochs = (
        f"{speed:,.1f}" if speed else "" for speed in (run.rows_per_second, run.rows_in_epochs)
    )
    print(
        f"  {side:24}{run.seconds:9.1f}{overall:>9}{in_epochs:>11}"
        f"{run.accuracy:10.2%}{run.peak_gib:10.2f}",
        flush=True,
    )


def _conclude(runs: list[Measurement], peers: list[Measurement]) -> None:
    def means(field: str) -> list[float]:
        return [mean(getattr(run, field) or 0 for run in side) for side in (runs, peers)]

    seconds, speeds, accuracies = map(means, ("seconds", "rows_per_second", "accuracy"))
    print(f"  speed-up: {seconds[1] / seconds[0]:.2f} for the whole process", end="")
    if speeds[0]:
        print(f", {speeds[0] / speeds[1]:.2f} in rows a second", end="")
    print(f"; accuracy: {100 * (accuracies[0] - accuracies[1]):+.2f} points", flush=True)


if __name__ == "__main__":
    main()
