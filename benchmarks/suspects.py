"""How many of the top suspects are rows whose labels were changed at random."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import topwork

SHARE_CHANGED = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a CSV file with the columns text and label")
    parser.add_argument("test", type=Path)
    arguments = parser.parse_args()
    data, rng = pd.read_csv(arguments.train), np.random.default_rng(0)
    classes = data["label"].unique()
    changed = rng.permutation(len(data))[: round(SHARE_CHANGED * len(data))]
    data.loc[changed, "label"] = [
        rng.choice(classes[classes != old]) for old in data["label"][changed]
    ]
    with tempfile.TemporaryDirectory() as out:
        topwork.fit(data, method="probe", test=arguments.test, out=out, quiet=True)
        places = pd.read_csv(Path(out) / "suspects.csv")["place"][: len(changed)]
    found = np.isin(places.str.removeprefix("row ").astype(int) - 1, changed).sum()
    print(f"{found} of the top {len(changed)} suspects were changed: {found / len(changed):.1%}")


if __name__ == "__main__":
    main()
