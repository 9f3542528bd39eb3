"""The backbones that Topwork chooses among by itself."""

from pathlib import Path
from typing import Literal, NamedTuple

Use = Literal["English text", "multilingual text", "images"]


class Entry(NamedTuple):
    name: str
    use: Use
    megabytes: int
    licence: str
    cost: float
    """The time that a row takes on a CPU, against the first entry for the same use."""


# For each use, the small model and then the large one.
CATALOGUE = (
    Entry("sentence-transformers/all-MiniLM-L6-v2", "English text", 91, "Apache-2.0", 1),
    Entry("sentence-transformers/all-mpnet-base-v2", "English text", 438, "Apache-2.0", 6),
    Entry(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "multilingual text",
        471,
        "Apache-2.0",
        1,
    ),
    Entry(
        "sentence-transformers/paraphrase-multilingual-mpnet-base-v2",
        "multilingual text",
        1_112,
        "Apache-2.0",
        3,
    ),
    Entry("facebook/dinov2-small", "images", 88, "Apache-2.0", 1),
    Entry("facebook/dinov2-base", "images", 346, "Apache-2.0", 3),
)


def small_and_large(use: Use) -> list[Entry]:
    return [entry for entry in CATALOGUE if entry.use == use]


def named_in(option: str | None) -> list[str]:
    """The backbones that an option lists. A folder's name may have a comma of its own."""
    if option and Path(option).expanduser().is_dir():
        return [option]
    return list(dict.fromkeys(filter(None, map(str.strip, (option or "").split(",")))))
