"""Data in the form that the peers read: train.csv and test.csv, or train/ and test/ folders."""

import shutil
from functools import cache
from pathlib import Path

import pandas as pd

from benchmarks import generated

GENERATORS = {"texts": (generated.write_texts, 20_000), "photos": (generated.write_photos, 4_000)}


@cache
def folder_of(
    name: str, data: Path | None, scratch: Path, every: int = 1, sample: int | None = None
) -> Path:
    """Keep one row in `every`, and of a table's training rows a random `sample`."""
    folder = scratch / f"{name}{sample or ''}"
    if name in GENERATORS:
        write, rows = GENERATORS[name]
        return write(folder, rows // every)
    folder.mkdir()
    for part in "train", "test":
        (source,) = (data / name).glob(f"{part}.*")
        if source.suffix == ".zip":
            shutil.unpack_archive(source, folder / part)
            for number, photo in enumerate(sorted((folder / part).glob("*/*"))):
                if number % every:
                    photo.unlink()
        else:
            table = _table(source)
            table = table.sample(sample, random_state=0) if sample and part == "train" else table
            table[::every].to_csv(folder / f"{part}.csv", index=False)
    return folder


def as_arguments(folder: Path) -> list[str | Path]:
    """How Topwork is given the same files."""
    (train,), (test,) = folder.glob("train*"), folder.glob("test*")
    return [train, "--test", test]


def _table(source: Path) -> pd.DataFrame:
    if source.suffix == ".parquet":
        return pd.read_parquet(source)
    return pd.read_csv(source, dtype=str, keep_default_na=False)
