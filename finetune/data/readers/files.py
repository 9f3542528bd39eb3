"""A file of rows, its text, and the limits on what is read."""

import codecs
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TextIO

from topwork.finetune.core.errors import InputError, cited
from topwork.finetune.core.events import notice

MAX_COLUMNS = 20_000
MAX_CELL_CHARACTERS = 10_000_000
BYTES_SAMPLED, MAX_LINE_BYTES = 2**24, 2**26
MOJIBAKE = re.compile(r"[ÂÃ][^\0-\x7fÀ-ÿ]|â€|ðŸ|\u201a.\u201a|(?:([¡-ÿ])(?!\1)){4}")
"""What Windows-1252 makes of damaged UTF-8, of Shift JIS and of other alphabets."""


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    """What messages call it. The path may be that of an unpacked copy."""
    expected: Collection[str]
    """Headings that it should have, by which its header or its sheet is found."""
    sheet: str | None = None
    is_streamed: bool = False
    """If so, its rows are not held, and a damaged one is marked instead of refusing the file."""
    encoding: str | None = None

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        """Its text, which can be read any number of times without being held."""
        try:
            with self.path.open(encoding=self._codec, newline="") as stream:
                yield stream
        except UnicodeError:
            raise self._refusal() from None

    @cached_property
    def _codec(self) -> str:
        if self.encoding:
            return "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with self.path.open("rb") as stream:
            sample = stream.read(BYTES_SAMPLED) + stream.readline(MAX_LINE_BYTES)
        if sample.startswith(codecs.BOM_UTF32_LE):  # It would pass for UTF-16.
            raise self._refusal()
        if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        with suppress(UnicodeError):
            sample.decode()
            return "utf-8-sig"
        if _is_mojibake(text := sample.decode("cp1252")):
            raise self._refusal()
        word = next(word for word in re.split("[\0-,;]", text) if not word.isascii())
        notice(
            f"{self.name} is not valid UTF-8, so it is read as Windows-1252, as in "
            f"{cited(word)}. If that is wrong, give --encoding."
        )
        return "cp1252"

    def _refusal(self) -> InputError:
        with self.path.open(encoding="utf-8", errors="replace", newline="") as lines:
            line = next((n for n, line in enumerate(lines, start=1) if "\ufffd" in line), 1)
        return InputError(
            f"{self.name} is not {self.encoding or 'UTF-8, UTF-16 or Windows-1252'} text: line "
            f"{line} is damaged or in another encoding. Save it as UTF-8, or give its --encoding."
        )


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. Remove some."
        )


def _is_mojibake(text: str) -> bool:
    """charset-normalizer's `chaos` will not do: it rises with accents, and misses rare Cyrillic."""
    unusual = re.findall(r"[^\0-\x7f]+", text)
    return sum(1 for run in unusual if MOJIBAKE.search(run)) > len(unusual) / 4
