"""A file of rows, its text, and the limits on what is read."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from topwork.finetune.errors import InputError, cited
from topwork.finetune.events import notice

MOST_COLUMNS = 20_000
MOST_CELL_CHARACTERS = 10_000_000
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
GARBLED = re.compile(r"[ÂÃ][^\0-\x7fÀ-ÿ]|â€|ðŸ|(?:([¡-ÿ])(?!\1)){4}")
"""What Windows-1252 makes of damaged UTF-8, and of other alphabets."""


class File(NamedTuple):
    path: Path
    name: str
    """What messages call it. The path may be that of an unpacked copy."""
    expected: Collection[str]
    """Headings that it should have, by which its header or its sheet is found."""
    sheet: str | None = None


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, over the limit of {MOST_COLUMNS:,}. Remove some."
        )


def text_of(file: File) -> str:
    # The first encoding that fits: the library's own ranking takes some UTF-8 for Windows-1252.
    fitting = charset_normalizer.from_path(
        file.path, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(fitting, key=lambda each: ENCODINGS.index(each.encoding), default=None)
    if match is None or (match.encoding == "cp1252" and _is_garbled(str(match))):
        valid = file.path.read_bytes().decode(errors="replace").partition("\ufffd")[0]
        raise InputError(
            f"{file.name} is not UTF-8, UTF-16 or Windows-1252 text: line "
            f"{len(lines_of(valid))} is damaged or in another encoding. Save it as UTF-8."
        )
    if match.encoding == "cp1252":
        words = (word for word in re.split("[\0-,;]", str(match)) if not word.isascii())
        example = cited(next(words))
        notice(f"{file.name} is not valid UTF-8, so it is read as Windows-1252, as in {example}.")
    return str(match)


def lines_of(text: str) -> list[str]:
    """As an editor counts them: `splitlines` also breaks at a form feed and its like."""
    return re.split("\r\n|\r|\n", text)


def _is_garbled(text: str) -> bool:
    """Western text fits the pattern too, but seldom."""
    unusual = re.findall(r"[^\0-\x7f]+", text)
    return sum(1 for run in unusual if GARBLED.search(run)) > len(unusual) / 4
