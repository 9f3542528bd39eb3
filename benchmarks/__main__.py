"""Run Topwork and a peer script in turn, and print how they compare."""

import argparse
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pandas as pd

from benchmarks import generated, measure
from benchmarks.contests import ON_GENERATED_DATA, ON_REAL_DATA, TIMM, Contest
from topwork.finetune.hardware import Hardware

CONTESTS = ON_REAL_DATA | ON_GENERATED_DATA
GENERATORS = {"texts": generated.write_texts, "photos": generated.write_photos}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder of the peer scripts")
    parser.add_argument("data", type=Path, nargs="?", help="without it, rows are generated")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=CONTESTS, metavar="CONTEST")
    arguments = parser.parse_args()
    names = arguments.only or list(ON_REAL_DATA if arguments.data else ON_GENERATED_DATA)
    if not arguments.data and set(names) & set(ON_REAL_DATA):
        parser.error("these contests need the data folder")

    print(f"{'':22}{'':9}{'seconds':>9}{'rows/s':>9}{'accuracy':>10}{'peak GiB':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            ours, theirs = _hold(CONTESTS[name], arguments, Path(scratch))
            _report(name, ours, theirs)


def _hold(
    contest: Contest, arguments: argparse.Namespace, scratch: Path
) -> tuple[measure.Measurement, measure.Measurement]:
    data = _as_peers_read_it(contest.data, arguments.data, scratch)
    ending = "" if contest.script == TIMM else ".csv"
    command, *options = contest.ours.split()
    device = ["--device", arguments.device]
    ours = [command, data / f"train{ending}", "--test", data / f"test{ending}", *options, *device]
    theirs = [data, *contest.theirs.split(), *device]
    if backbone := contest.backbone:
        prefix = ""
        if backbone in generated.BACKBONES:
            generated.write_backbone(backbone, scratch / backbone)
            backbone, prefix = str(scratch / backbone), "local-dir:" * (contest.script == TIMM)
        ours += ["--backbone", backbone]
        theirs += ["--model", prefix + backbone]
    has_bf16 = arguments.device == "cuda" or Hardware.choose("cpu").precision == "bf16"
    script = arguments.peers / contest.script
    return measure.topwork(ours), measure.peer(script, tuple(theirs), bf16=has_bf16)


@cache
def _as_peers_read_it(name: str, data: Path, scratch: Path) -> Path:
    """train.csv and test.csv, or the folders train/ and test/. Topwork gets the same."""
    folder = scratch / name
    folder.mkdir()
    if name in GENERATORS:
        GENERATORS[name](folder)
        return folder
    for part in "train", "test":
        (source,) = (data / name).glob(f"{part}.*")
        if source.suffix == ".zip":
            shutil.unpack_archive(source, folder / part)
        elif source.suffix == ".parquet":
            pd.read_parquet(source).to_csv(folder / f"{part}.csv", index=False)
        else:
            shutil.copy(source, folder)
    return folder


def _report(name: str, ours: measure.Measurement, theirs: measure.Measurement) -> None:
    for title, side, each in (name, "Topwork", ours), ("", "peer", theirs):
        speed = f"{each.rows_per_second:,.0f}" if each.rows_per_second else ""
        print(
            f"{title:22}{side:9}{each.seconds:9.1f}{speed:>9}"
            f"{each.accuracy:10.1%}{each.peak_gib:10.2f}"
        )
    faster = ""
    if ours.rows_per_second and theirs.rows_per_second:
        faster = f"{ours.rows_per_second / theirs.rows_per_second:.2f}x"
    print(f"{'':22}{'speed-up':9}{theirs.seconds / ours.seconds:8.2f}x{faster:>9}", flush=True)


if __name__ == "__main__":
    main()
