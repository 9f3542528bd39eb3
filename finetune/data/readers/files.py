"""A file of rows, its text, and the limits on what is read."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

import charset_normalizer

from topwork.finetune.core.errors import InputError, cited
from topwork.finetune.core.events import notice

MAX_COLUMNS = 20_000
MAX_CELL_CHARACTERS = 10_000_000
ENCODINGS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}
BYTES_SAMPLED, MAX_LINE_BYTES = 2**24, 2**26
MOJIBAKE = re.compile(r"[ÂÃ][^\0-\x7fÀ-ÿ]|â€|ðŸ|\u201a.\u201a|(?:([¡-ÿ])(?!\1)){4}")
"""What Windows-1252 makes of damaged UTF-8, of Shift JIS and of other alphabets."""


class File(NamedTuple):
    path: Path
    name: str
    """What messages call it. The path may be that of an unpacked copy."""
    expected: Collection[str]
    """Headings that it should have, by which its header or its sheet is found."""
    sheet: str | None = None
    is_streamed: bool = False
    """If so, its rows are not held, and a damaged one is marked instead of refusing the file."""
    encoding: str | None = None


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. Remove some."
        )


class Text:
    """A file's text, which can be read any number of times without being held."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._encoding = (
            "utf-8-sig" if file.encoding == "utf-8" else file.encoding or self._detected()
        )

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            with self._file.path.open(encoding=self._encoding, newline="") as stream:
                yield stream
        except UnicodeError:
            raise self._refusal() from None

    def _detected(self) -> str:
        with self._file.path.open("rb") as stream:
            sample = stream.read(BYTES_SAMPLED) + stream.readline(MAX_LINE_BYTES)
            sample += stream.read(len(sample) % 2 * stream.peek().startswith(b"\0"))  # UTF-16.
        fitting = charset_normalizer.from_bytes(
            sample, cp_isolation=list(ENCODINGS), threshold=math.inf, preemptive_behaviour=False
        )
        # The first that fits: the library's own ranking takes some UTF-8 for Windows-1252.
        match = min(fitting, key=lambda each: list(ENCODINGS).index(each.encoding), default=None)
        if match is None or (match.encoding == "cp1252" and _is_mojibake(str(match))):
            raise self._refusal()
        if match.encoding == "cp1252":
            word = next(word for word in re.split("[\0-,;]", str(match)) if not word.isascii())
            notice(
                f"{self._file.name} is not valid UTF-8, so it is read as Windows-1252, as in "
                f"{cited(word)}. If that is wrong, give --encoding."
            )
        return ENCODINGS[match.encoding]

    def _refusal(self) -> InputError:
        name, stated = self._file.name, self._file.encoding
        with self._file.path.open(encoding="utf-8", errors="replace", newline="") as lines:
            line = next((n for n, line in enumerate(lines, start=1) if "\ufffd" in line), 1)
        return InputError(
            f"{name} is not {stated or 'UTF-8, UTF-16 or Windows-1252'} text: line {line} is "
            "damaged or in another encoding. Save it as UTF-8, or give its --encoding."
        )


def _is_mojibake(text: str) -> bool:
    """Not by the library's `chaos`, which rises with any accents and misses sparse Cyrillic."""
    unusual = re.findall(r"[^\0-\x7f]+", text)
    return sum(1 for run in unusual if MOJIBAKE.search(run)) > len(unusual) / 4
