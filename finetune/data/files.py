"""A file of rows, its text, and the limits on what is read."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

import charset_normalizer

from topwork.finetune.errors import InputError, cited
from topwork.finetune.events import notice

MOST_COLUMNS = 20_000
MOST_CELL_CHARACTERS = 10_000_000
ENCODINGS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}
BLOCK, LONGEST_LINE = 2**22, 2**26
GARBLED = re.compile(r"[ÂÃ][^\0-\x7fÀ-ÿ]|â€|ðŸ|(?:([¡-ÿ])(?!\1)){4}")
"""What Windows-1252 makes of damaged UTF-8, and of other alphabets."""


class File(NamedTuple):
    path: Path
    name: str
    """What messages call it. The path may be that of an unpacked copy."""
    expected: Collection[str]
    """Headings that it should have, by which its header or its sheet is found."""
    sheet: str | None = None
    is_streamed: bool = False
    """If so, its rows are not held, and a damaged one is marked instead of refusing the file."""


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, over the limit of {MOST_COLUMNS:,}. Remove some."
        )


class Text:
    """A file's text, which can be read any number of times without being held."""

    def __init__(self, file: File) -> None:
        self._file, sample = file, _telling_block(file.path)
        # The first encoding that fits: the library's own ranking takes some UTF-8 for Windows-1252.
        fitting = charset_normalizer.from_bytes(
            sample, cp_isolation=list(ENCODINGS), threshold=math.inf, preemptive_behaviour=False
        )
        match = min(fitting, key=lambda each: list(ENCODINGS).index(each.encoding), default=None)
        if match is None or (match.encoding == "cp1252" and _is_garbled(str(match))):
            raise self._refusal()
        self._encoding = ENCODINGS[match.encoding]
        if match.encoding == "cp1252":
            words = (word for word in re.split("[\0-,;]", str(match)) if not word.isascii())
            example = cited(next(words))
            notice(
                f"{file.name} is not valid UTF-8, so it is read as Windows-1252, as in {example}."
            )

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            with self._file.path.open(encoding=self._encoding, newline="") as stream:
                yield stream
        except UnicodeError:
            raise self._refusal() from None

    def _refusal(self) -> InputError:
        with self._file.path.open(encoding="utf-8", errors="replace", newline="") as lines:
            line = next((n for n, line in enumerate(lines, start=1) if "\ufffd" in line), 1)
        return InputError(
            f"{self._file.name} is not UTF-8, UTF-16 or Windows-1252 text: line {line} is damaged "
            "or in another encoding. Save it as UTF-8."
        )


def _telling_block(path: Path) -> bytes:
    """The first that is not plain ASCII, or else the last. It ends with a whole line."""
    with path.open("rb") as stream:
        while (block := stream.read(BLOCK)).isascii() and b"\0" not in block and stream.peek():
            pass
        block += stream.readline(LONGEST_LINE)
        return block + stream.read(stream.peek().startswith(b"\0"))  # UTF-16 has a byte to come.


def _is_garbled(text: str) -> bool:
    """Western text fits the pattern too, but seldom."""
    unusual = re.findall(r"[^\0-\x7f]+", text)
    return sum(1 for run in unusual if GARBLED.search(run)) > len(unusual) / 4
