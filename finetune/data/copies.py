"""Which rows are copies: of one another, or of rows that a model has learnt from."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.data.split import linked
from topwork.finetune.errors import listed
from topwork.finetune.examples import Examples, Roles

MAX_COPIES = 10
"""A text that recurs more often, and in over 2% of the rows, is a stock one like "No comment"."""

MAX_CHANCE = 0.5
"""Where more of a narrow table's rows than this share have a twin, no copy can be told."""

MIN_DISTINCT_CONTENTS = 0.9
"""A text alone marks a row only where different rows seldom share one."""

NO_HASH, NO_MATCH = 0, -1
PAIRS_NAMED = 3


def hashed(keys: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(each.encode(), digest_size=8).digest() for each in keys)
    return np.frombuffer(b"".join(digests), "<i8").copy()


def with_keys(examples: Examples, counted: np.ndarray) -> Examples:
    """Add the `key` that copies share, and whether a row `is_stock` among the `counted` ones.

    A text or an image that recurs is a copy whatever its side columns say, unless it is stock.
    """
    contents, sides = examples.fact("content"), examples.fact("side")
    counts = Counter(contents[counted])
    most = max(MAX_COPIES, counts.total() / 50)
    is_stock = np.array([bool(content) and counts[content] > most for content in contents])
    keys = np.where(is_stock | (contents == ""), contents + sides, contents)
    return examples.with_facts(key=pa.array(keys, pa.large_string()), is_stock=is_stock)


def clustered(examples: Examples, *, with_copies: bool) -> Examples:
    """Rows of one `cluster` count as one draw in an interval."""
    bonds = ["group", "path_group", *["key"] * with_copies]
    return examples.with_facts(cluster=linked([examples.fact(name) for name in bonds]))


def chance_of_a_twin(examples: Examples, roles: Roles) -> float:
    """That a new row equals one of these. It is 0 unless the columns allow few different rows."""
    values = (pc.count_distinct(column, "all").as_py() for column in examples.table.columns)
    if set(roles.modalities) != {"table"} or math.prod(values) >= 10 * len(examples):
        return 0.0
    counts = np.unique_counts(examples.fact("hash")).counts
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
    def of(cls, examples: Examples, roles: Roles) -> Self:
        if (chance := chance_of_a_twin(examples, roles)) > MAX_CHANCE:
            return cls(np.zeros(0, np.int64))
        is_stock, has_sides = examples.fact("is_stock"), examples.fact("side") != ""
        hashes = np.where(is_stock & ~has_sides, NO_HASH, examples.fact("hash"))
        contents = _content_hashes(examples, roles)
        contents[is_stock[: len(contents)]] = NO_HASH
        has_one = np.flatnonzero(contents != NO_HASH)
        if len(set(contents[has_one])) < MIN_DISTINCT_CONTENTS * len(set(hashes[has_one])):
            contents = contents[:0]
        return cls(hashes, contents, *_numbered_places(examples), chance)

    @property
    def can_tell(self) -> bool:
        return bool(len(self.hashes))

    def matches(self, examples: Examples, roles: Roles) -> np.ndarray:
        """For each of these rows, the one that it repeats, or NO_MATCH."""
        found = _index_in(self.hashes, examples.fact("hash"))
        if len(self.content_hashes):
            by_content = _index_in(self.content_hashes, _content_hashes(examples, roles))
            found = np.where(found == NO_MATCH, by_content, found)
        error = math.sqrt(self.chance * (1 / len(examples) + 2 / max(1, len(self.hashes))))
        is_chance = np.mean(found != NO_MATCH) <= self.chance + 3 * error
        return np.full_like(found, NO_MATCH) if is_chance else found

    def clustered(self, examples: Examples) -> Examples:
        """Later rows, whose copies are one cluster unless such rows recur by chance."""
        keyed = with_keys(examples, np.ones(len(examples), bool))
        return clustered(keyed, with_copies=self.can_tell)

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


def _content_hashes(examples: Examples, roles: Roles) -> np.ndarray:
    if "table" not in roles.modalities or len(roles.modalities) == 1:
        return np.zeros(0, np.int64)
    contents = examples.fact("content")
    return np.where(contents == "", NO_HASH, hashed(contents))


def _index_in(known: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    found = pc.index_in(pa.array(hashes), pa.array(known)).fill_null(NO_MATCH).to_numpy()
    return np.where(hashes == NO_HASH, NO_MATCH, found)


def _numbered_places(examples: Examples) -> tuple[np.ndarray, list[list[str]]]:
    found = pc.extract_regex(examples.facts["place"], r"^(?:line|row) (?P<number>\d{1,9})$")
    numbers = pc.struct_field(found, "number").cast(pa.int32()).fill_null(0).to_numpy()
    names = examples.facts["source"].combine_chunks().dictionary_encode()
    firsts = examples.facts["place"].take(np.unique(names.indices, return_index=True)[1])
    sources = [
        [PurePath(name).name, "line" if re.match(r"line \d", first) else "row"]
        for name, first in zip(names.dictionary.to_pylist(), firsts.to_pylist(), strict=True)
    ]
    return np.column_stack([names.indices, numbers]).astype(np.int32), sources
