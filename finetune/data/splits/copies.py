"""Which rows are copies: of one another, or of rows that a model has learnt from."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.errors import listed
from topwork.finetune.data.examples import NO_HASH, Examples, LabelledExamples, Roles
from topwork.finetune.data.splits.holdout import linked

MAX_COPIES, MAX_SHARE_OF_COPIES, MAX_OVER_THE_MEDIAN = 10, 0.02, 3
"""A text that recurs more often by all three measures is a stock one, like "No comment"."""
FEW_CONTENTS = 10
"""With no more different texts than this, the median says nothing."""

MAX_CHANCE = 0.5
"""Where more of a narrow table's rows than this share have a twin, no copy can be told."""

MIN_DISTINCT_CONTENTS = 0.9
"""A text alone marks a row only where different rows seldom share one."""

NO_MATCH = -1
PAIRS_NAMED = 3


def hashed(keys: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(each.encode(), digest_size=8).digest() for each in keys)
    return np.frombuffer(b"".join(digests), "<i8").copy()


def are_stock(examples: LabelledExamples) -> np.ndarray:
    """Which rows have a text or image that many unrelated rows have. Held-out ones do not count."""
    contents, is_held_out = examples.content_hashes, examples.is_held_out
    own = contents if is_held_out.all() else contents[~is_held_out]
    values, counts = np.unique_counts(own[own != NO_HASH])
    usual = MAX_OVER_THE_MEDIAN * np.median(counts) if len(counts) > FEW_CONTENTS else 0
    limit = max(MAX_COPIES, MAX_SHARE_OF_COPIES * len(own), usual)
    return np.isin(contents, values[counts > limit])


def keys_of(examples: LabelledExamples) -> np.ndarray:
    """What copies share. A text or image that recurs is one whatever its side columns say."""
    by_whole_row = are_stock(examples) | (examples.content_hashes == NO_HASH)
    return np.where(by_whole_row, examples.hashes, examples.content_hashes)


def clustered(examples: LabelledExamples, *, with_copies: bool) -> LabelledExamples:
    keys = [examples.groups, examples.path_groups, *[keys_of(examples)] * with_copies]
    return replace(examples, clusters=linked(keys))


def chance_of_a_twin(examples: LabelledExamples, roles: Roles) -> float:
    """That a new row equals one of these. It is 0 unless the columns allow few different rows."""
    values = (pc.count_distinct(column, "all").as_py() for column in examples.table.columns)
    if set(roles.modalities) != {"table"} or math.prod(values) >= 10 * len(examples):
        return 0.0
    counts = np.unique_counts(examples.hashes).counts
    return float(counts[counts > 1].sum() / len(examples))  # Good and Turing's estimate.


@dataclass(frozen=True)
class SeenRows:
    """Hashes of the rows that a model learnt from or was chosen on, and where each row was."""

    hashes: np.ndarray
    content_hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Of the text and image alone, where rows have side columns too."""
    places: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    """[rows, 2]: an index into `sources`, and a line or row number. An image's name is not kept."""
    sources: Sequence[Sequence[str]] = ()
    """Each a file's name, and "line" or "row"."""
    chance: float = 0.0

    @classmethod
    def of(cls, examples: LabelledExamples, roles: Roles) -> Self:
        if (chance := chance_of_a_twin(examples, roles)) > MAX_CHANCE:
            return cls(np.zeros(0, np.int64))
        is_stock, has_sides = are_stock(examples), examples.hashes != examples.content_hashes
        hashes = np.where(is_stock & ~has_sides, NO_HASH, examples.hashes)
        contents = np.where(is_stock, NO_HASH, examples.content_hashes)
        contents = contents if has_sides.any() and contents.any() else contents[:0]
        has_one = np.flatnonzero(contents != NO_HASH)
        if len(set(contents[has_one])) < MIN_DISTINCT_CONTENTS * len(set(hashes[has_one])):
            contents = contents[:0]
        return cls(hashes, contents, *_numbered_places(examples), chance)

    @property
    def can_tell(self) -> bool:
        return bool(len(self.hashes))

    def matches(self, examples: LabelledExamples) -> np.ndarray:
        """For each of these rows, the one that it repeats, or NO_MATCH."""
        found = _index_in(self.hashes, examples.hashes)
        exact = _index_in(self.hashes, examples.exact_hashes)
        for other in exact, _index_in(self.content_hashes, examples.content_hashes):
            found = np.where(found == NO_MATCH, other, found)
        error = math.sqrt(self.chance * (1 / len(examples) + 2 / max(1, len(self.hashes))))
        is_chance = np.mean(found != NO_MATCH) <= self.chance + 3 * error
        return np.full_like(found, NO_MATCH) if is_chance else found

    def clustered(self, examples: LabelledExamples) -> LabelledExamples:
        """Later rows, whose copies are one cluster unless such rows recur by chance."""
        return clustered(examples, with_copies=self.can_tell)

    def place(self, row: int) -> str:
        if row >= len(self.places) or not self.places[row, 1]:
            return "a training row"
        name, unit = self.sources[self.places[row, 0]]
        return f"{unit} {self.places[row, 1]} of {name}"


def named_pairs(examples: Examples, matches: np.ndarray, place: Callable[[int], str]) -> str:
    """For a message: "line 4 matches line 90 of train.csv, …"."""
    rows = np.flatnonzero(matches != NO_MATCH).tolist()
    pairs = (f"{examples.where([row])} matches {place(matches[row])}" for row in rows[:PAIRS_NAMED])
    return listed(pairs) + " and more" * (len(rows) > PAIRS_NAMED)


def _index_in(known: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    found = pc.index_in(pa.array(hashes), pa.array(known)).fill_null(NO_MATCH).to_numpy()
    return np.where(hashes == NO_HASH, NO_MATCH, found)


def _numbered_places(examples: Examples) -> tuple[np.ndarray, list[list[str]]]:
    found = pc.extract_regex(examples.places, r"^(?:line|row) (?P<number>\d{1,9})$")
    numbers = pc.struct_field(found, "number").cast(pa.int32()).fill_null(0).to_numpy()
    names = examples.sources.combine_chunks().dictionary_encode()
    firsts = examples.places.take(np.unique(names.indices, return_index=True)[1])
    sources = [
        [PurePath(name).name, "line" if re.match(r"line \d", first) else "row"]
        for name, first in zip(names.dictionary.to_pylist(), firsts.to_pylist(), strict=True)
    ]
    return np.column_stack([names.indices, numbers]).astype(np.int32), sources
