"""A document as HTML or as Markdown. In both, users' text stays text."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from topwork.finetune.core.errors import printable
from topwork.service.report import drawing
from topwork.service.report.document import Block, Cards, Code, Document, Table

MEANINGFUL = re.compile(r"[\\`*_\[\]<>|$~&#@!]|^[-+=]|(?<=^\d)[.)](?= )|:(?=//|\w+:)|(?<=www)\.")


def as_html(document: Document) -> str:
    return _template().render(document=document)


def as_markdown(document: Document) -> str:
    """Charts and pictures are left to the page."""
    parts = [f"# {_plain(document.title)}", _plain(document.subtitle)]
    for answer in document.answers:
        parts += [f"## {answer.question}", f"**{_plain(answer.headline)}**"]
        parts.append("\n".join(f"- {_plain(sentence)}" for sentence in answer.sentences))
    for section in document.sections:
        if blocks := list(filter(None, map(_block, section.blocks))):
            parts += [f"## {_plain(section.title)}", *blocks]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    match block:
        case str():
            return _plain(block)
        case Code(text):
            return "\n".join(f"    {line}" for line in printable(text).split("\n"))
        case Cards(cards):
            said = ((card.heading, "; ".join(map(": ".join, card.lines))) for card in cards)
            return "\n".join(f"- **{_plain(heading)}**: {_plain(lines)}" for heading, lines in said)
        case Table(title, header, rows, note, words):
            rule = [":--" if place < words else "--:" for place in range(len(header))]
            lines = [map(_plain, header), rule, *(map(_plain, row) for row in rows)]
            grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
            return "\n\n".join(filter(None, [title and f"### {_plain(title)}", grid, _plain(note)]))
    return ""


def _plain(text: str) -> str:
    return MEANINGFUL.sub(r"\\\g<0>", " ".join(printable(text).split()))


def _runs(blocks: Sequence[Block]) -> list[tuple[str, list[Block]]]:
    """Neighbouring charts share a row."""
    return [(kind.__name__, list(run)) for kind, run in groupby(blocks, type)]


def _with_flags(sentence: str) -> Markup:
    """A flag is set as code, and is never broken after its dashes."""
    escaped = str(escape(sentence))  # As Markup, it would escape the tags that are put in.
    return Markup(re.sub(r"(?<= )--[a-z][a-z0-9-]+", r"<code>\g<0></code>", escaped))


def _bars(table: Table) -> list[list[float] | None]:
    """Each row's low, value and high, as percentages of the column's width."""
    ends = [end for bar in table.bars if bar for end in bar] or [0]
    span = max(ends) - min(ends) or 1
    return [
        bar and [round(4 + 92 * (end - min(ends)) / span, 1) for end in bar] for bar in table.bars
    ]


def templates_of(package: str) -> Environment:
    return Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


@cache
def _template() -> Template:
    environment = templates_of("topwork.service.report")
    environment.globals |= {"drawing": drawing, "runs": _runs, "bars": _bars}
    environment.filters["prose"] = _with_flags
    return environment.get_template("page.html")
