"""A row's text columns as the token ids that a backbone reads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.errors import InputError
from topwork.finetune.encoding.inputs import Preprocessor, Settings, longer_than, offsets_of
from topwork.finetune.encoding.packing import Tokens, flattened
from topwork.finetune.encoding.tokenizers import BackboneTokenizer, in_chunks

MAX_CHARACTERS_PER_TOKEN = 24


class Run(NamedTuple):
    """Neighbouring tokens of one side of one text."""

    ids: list[int]
    side: int
    opens_text: bool


@dataclass(frozen=True)
class TextPreprocessor(Preprocessor):
    """Two columns are a pair, whose sides are pooled apart. More are read as one text."""

    kind: ClassVar[str] = "tokens"
    tokenizer: BackboneTokenizer
    max_tokens: int
    prefix: str
    can_pad: bool
    windows: int = 1
    joins_pairs: bool = False

    def encode(self, table: pa.Table, budget: Budget = UNLIMITED) -> Tokens:
        is_pair = table.num_columns == 2
        chunks = zip(*map(self._encode_some, in_chunks(table, budget)), strict=True)
        ids, sizes, opens_text, side, truncated = map(np.concatenate, chunks)
        return Tokens(
            np.pad(ids, (0, 1)),
            sizes,
            opens_text,
            side,
            truncated,
            sides=1 + is_pair,
            is_joint=is_pair and self.joins_pairs,
            can_pad=self.can_pad,
        )

    def save(self, folder: Path) -> Settings:
        self.tokenizer.save(folder)
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        return cls(BackboneTokenizer.load(folder), **settings)

    @cached_property
    def _markers(self) -> tuple[list[int], list[int]]:
        return self.tokenizer.markers()

    def _encode_some(self, table: pa.Table) -> tuple[np.ndarray, ...]:
        most = self.windows * self.max_tokens * MAX_CHARACTERS_PER_TOKEN
        columns = [
            self.tokenizer.encode([self.prefix + text[:most] for text in column.to_pylist()])
            for column in table.columns
        ]
        is_apart = len(columns) == 2 and not self.joins_pairs
        runs, sizes, truncated = list[Run](), [], []
        for cells in zip(*columns, strict=True):
            own, is_cut = list[Run](), False
            for side, together in enumerate([cells[:1], cells[1:]] if is_apart else [cells]):
                shares = self._shares(together)
                needed = max(math.ceil(len(c) / s) for c, s in zip(together, shares, strict=True))
                for window in range(min(max(needed, 1), self.windows)):
                    own += self._window(together, shares, window, side)
                is_cut |= needed > self.windows
            runs += own
            sizes.append(sum(len(run.ids) for run in own))
            truncated.append(is_cut)
        ids, lengths = flattened([run.ids for run in runs])
        opens_text = np.zeros(len(ids), bool)
        opens_text[offsets_of(lengths)[:-1][[run.opens_text for run in runs]]] = True
        sides = np.repeat(np.array([run.side for run in runs], np.int8), lengths)
        return (
            ids,
            np.array(sizes),
            opens_text,
            sides,
            np.array(truncated) | longer_than(most, table),
        )

    def _shares(self, cells: Sequence[list[int]]) -> list[int]:
        """The tokens of each cell in a window. Short cells leave their room to long ones."""
        room = self.max_tokens - len(cells) * sum(map(len, self._markers))
        if room < len(cells):
            raise InputError(f"{len(cells)} columns of text need more room. Raise --max-tokens.")
        shares = [0] * len(cells)
        for left, place in enumerate(sorted(range(len(cells)), key=lambda i: len(cells[i]))):
            shares[place] = max(1, min(len(cells[place]), room // (len(cells) - left)))
            room -= min(shares[place], len(cells[place]))
        return shares

    def _window(
        self, cells: Sequence[list[int]], shares: list[int], window: int, side: int
    ) -> Iterator[Run]:
        """A cell that fits is in every window, so that each part of the others sees it."""
        before, after = self._markers
        for place, (cell, share) in enumerate(zip(cells, shares, strict=True)):
            words = cell if len(cell) <= share else cell[window * share : (window + 1) * share]
            ids = before + words + after
            # With no markers and no words, there must still be something to pool.
            yield Run(ids or [0], place if len(cells) == 2 else side, place == 0)
