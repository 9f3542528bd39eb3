"""What a model remembers of its rows: enough to know them again, and to tell unlike ones."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file, save_file

from topwork.finetune.core.errors import cited, roughly
from topwork.finetune.core.recipe import Kind
from topwork.finetune.data import images
from topwork.finetune.data.examples import LabelledExamples, Roles
from topwork.finetune.data.schema.kinds import UNSPACED
from topwork.finetune.data.splits.copies import SeenRows

ROWS_SAMPLED, IMAGES_SAMPLED = 2_000, 300
MAX_TOKENS = 100
MIN_ROWS_OF_A_TOKEN = 5
FALSE_ALARMS = 0.01
MIN_CHANGE = 0.1
"""In the share of rows that have a trait. With many rows, a trifle would be significant."""
TRAITS, HASHES = "traits.json", "rows.safetensors"


class Trait(NamedTuple):
    """That a measure of a cell is under a value, or else that the cell has a word or category."""

    column: str
    measure: str | None
    value: float | str

    def __str__(self) -> str:
        if self.measure:
            limit = roughly(float(self.value))
            return f'the {self.measure} of "{self.column}" is under about {limit}'
        return f'"{self.column}" ' + (f"has {cited(self.value)}" if self.value else "is empty")


class Observed(NamedTuple):
    measures: dict[str, np.ndarray]
    tokens: Counter[str]

    def count(self, trait: Trait) -> int:
        if trait.measure:
            return int((self.measures[trait.measure] < trait.value).sum())
        return self.tokens[str(trait.value)]


class Shift(NamedTuple):
    trait: Trait
    before: float
    now: float

    @property
    def size(self) -> float:
        return abs(self.before - self.now)

    def __str__(self) -> str:
        return f"{self.trait} in {self.now:.0%}, against {self.before:.0%}"


@dataclass(frozen=True)
class DataProfile:
    seen: SeenRows
    rows: int
    counts: dict[Trait, int]
    """How many of `rows` sampled rows have each trait."""

    @classmethod
    def of(cls, examples: LabelledExamples, roles: Roles) -> Self:
        rows, observed = _observe(examples.table, examples.clusters, roles)
        counts = {
            trait: column.count(trait)
            for name, column in observed.items()
            for trait in _traits(name, column)
        }
        return cls(SeenRows.of(examples, roles), rows, counts)

    def shifts(self, table: pa.Table, clusters: np.ndarray, roles: Roles) -> list[Shift]:
        """Each column's largest change that Fisher's exact test does not put down to chance."""
        from scipy.stats import hypergeom

        rows, observed = _observe(table, clusters, roles)
        before = np.array(list(self.counts.values()))
        now = np.array([observed[trait.column].count(trait) for trait in self.counts])
        drawn = hypergeom(self.rows + rows, before + now, rows)
        chances = 2 * np.minimum(drawn.cdf(now), drawn.sf(now - 1)) * len(self.counts)
        every = map(Shift, self.counts, before / self.rows, now / rows, strict=True)
        found = sorted(compress(every, chances < FALSE_ALARMS), key=lambda shift: shift.size)
        largest = {shift.trait.column: shift for shift in found if shift.size >= MIN_CHANGE}
        return sorted(largest.values(), key=found.index, reverse=True)

    def save(self, folder: Path) -> None:
        seen = self.seen
        arrays = {name: getattr(seen, name) for name in ("hashes", "content_hashes", "places")}
        save_file(arrays, folder / HASHES)
        saved = {"rows": self.rows, "counts": list(self.counts.items())}
        saved["seen"] = {"sources": seen.sources, "chance": seen.chance}
        (folder / TRAITS).write_text(json.dumps(saved))

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / TRAITS).read_bytes())
        counts = {Trait(*trait): count for trait, count in saved["counts"]}
        arrays: dict[str, Any] = load_file(folder / HASHES)
        return cls(SeenRows(**arrays, **saved.get("seen", {})), saved["rows"], counts)


def _observe(
    table: pa.Table, clusters: np.ndarray, roles: Roles
) -> tuple[int, dict[str, Observed]]:
    """One row of each cluster, since the test takes rows to be independent."""
    order = np.random.default_rng(0).permutation(len(table))
    rows = order[np.sort(np.unique(clusters[order], return_index=True)[1])]
    sample = table.take(rows[: IMAGES_SAMPLED if "image" in roles.modalities else ROWS_SAMPLED])
    # New rows always have newer dates.
    kinds = {name: kind for name, kind in roles.inputs.items() if kind != "date"}
    return len(sample), {name: _observed(sample[name], kind) for name, kind in kinds.items()}


def _observed(column: pa.ChunkedArray, kind: Kind) -> Observed:
    if kind == "number":
        return Observed({"value": column.to_numpy()}, Counter({"": column.null_count}))
    if kind == "image":
        found = images.map_files(partial(images.decode, side=32), column)
        pixels = np.array([each for each in found if not isinstance(each, str)]) / 255
        return Observed(_looks(pixels.reshape(-1, 32, 32, 3)), Counter())
    cells = column.to_pylist()
    if kind == "category":
        return Observed({}, Counter(cells))
    spaced = (UNSPACED.sub(r" \g<0> ", cell[:2_000].lower()) for cell in cells)
    words = Counter(word for cell in spaced for word in sorted(set(re.findall(r"\w+", cell))))
    return Observed({"length": np.array(list(map(len, cells)))}, words)


def _looks(pixels: np.ndarray) -> dict[str, np.ndarray]:
    grey = pixels.mean(3)
    return {
        "brightness": grey.mean((1, 2)),
        "contrast": grey.std((1, 2)),
        "saturation": np.ptp(pixels, axis=3).mean((1, 2)),
        "warmth": (pixels[..., 0] - pixels[..., 2]).mean((1, 2)),
        "detail": np.abs(np.diff(grey, axis=2)).mean((1, 2)),
    }


def _traits(name: str, column: Observed) -> list[Trait]:
    common = column.tokens.most_common(MAX_TOKENS)
    traits = [Trait(name, None, t) for t, rows in common if rows >= MIN_ROWS_OF_A_TOKEN or not t]
    for measure, values in column.measures.items():
        if len(known := values[~np.isnan(values)]):
            cuts = [*np.quantile(known, np.linspace(0, 0.9, 10)), np.nextafter(known.max(), np.inf)]
            traits += [Trait(name, measure, float(cut)) for cut in np.unique(cuts)]
    return traits
