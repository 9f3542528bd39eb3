"""What a report is made of. HTML and Markdown are two renderings of the same document."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Point = tuple[float, float]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    words: int = 1
    """How many of the first columns hold words. The rest hold figures."""
    marked: int | None = None
    bars: Sequence[tuple[float, float, float] | None] = ()
    """Each row's low, value and high, to be drawn after its second column."""
    shades: Sequence[Sequence[float]] = ()
    """From 0 to 1, for each figure."""


@dataclass(frozen=True)
class Axis:
    title: str
    is_log: bool = False
    is_share: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    style: Literal["line", "marked line", "dots", "named dots", "guide", "ring"] = "marked line"


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    x: Axis | None = None
    y: Axis | None = None
    note: str = ""


@dataclass(frozen=True)
class Card:
    heading: str
    lines: Sequence[tuple[str, str]]
    """Each a name and a value."""
    jpeg: str | None = None
    """In base 64."""


@dataclass(frozen=True)
class Cards:
    cards: Sequence[Card]


@dataclass(frozen=True)
class Code:
    text: str


Block = str | Table | Chart | Cards | Code


@dataclass(frozen=True)
class Answer:
    question: str
    headline: str
    sentences: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    is_open: bool = False


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    answers: Sequence[Answer] = ()
    sections: Sequence[Section] = ()
