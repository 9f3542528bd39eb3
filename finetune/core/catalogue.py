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
    """The time that a token or an image's patch takes on a CPU, against MiniLM's."""
    larger: str | None = None
    """The next model of its family, which is tried if this one wins and the rows are few."""


SENTENCES = "sentence-transformers/"
# For each use, the cheapest comes first.
# fmt: off
CATALOGUE = (
    Entry(f"{SENTENCES}all-MiniLM-L6-v2", "English text", 91, "Apache-2.0", 1,
          f"{SENTENCES}all-mpnet-base-v2"),
    Entry("intfloat/e5-small-v2", "English text", 133, "MIT", 2, "intfloat/e5-base-v2"),
    Entry(f"{SENTENCES}all-mpnet-base-v2", "English text", 438, "Apache-2.0", 6),
    Entry("intfloat/e5-base-v2", "English text", 438, "MIT", 6),
    Entry(f"{SENTENCES}paraphrase-multilingual-MiniLM-L12-v2", "multilingual text", 471,
          "Apache-2.0", 2, f"{SENTENCES}paraphrase-multilingual-mpnet-base-v2"),
    Entry(f"{SENTENCES}paraphrase-multilingual-mpnet-base-v2", "multilingual text", 1_112,
          "Apache-2.0", 6),
    Entry("facebook/dinov2-small", "images", 88, "Apache-2.0", 2, "facebook/dinov2-base"),
    Entry("facebook/dinov2-base", "images", 346, "Apache-2.0", 6),
)
# fmt: on
ENTRIES = {entry.name: entry for entry in CATALOGUE}


def small(use: Use) -> list[Entry]:
    """The smallest of each family, which are always tried."""
    larger = {entry.larger for entry in CATALOGUE}
    return [entry for entry in CATALOGUE if entry.use == use and entry.name not in larger]


def named_in(option: str | None) -> list[str]:
    """The backbones that an option lists. A folder's name may have a comma of its own."""
    if option and Path(option).expanduser().is_dir():
        return [option]
    return list(dict.fromkeys(filter(None, map(str.strip, (option or "").split(",")))))
