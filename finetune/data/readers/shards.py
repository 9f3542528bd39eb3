"""Several files of one table, which may be named after their parts of the split."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import pyarrow as pa

from topwork.finetune.core.errors import InputError, listed, quoted
from topwork.finetune.data.cells import as_json, tidy_column, values_of
from topwork.finetune.data.examples import Examples, folded
from topwork.finetune.data.readers.image_folders import PART_NAMES
from topwork.finetune.data.schema.dates import DateParser
from topwork.finetune.data.schema.numbers import NumberParser
from topwork.finetune.data.streams import Stream


def in_order(path: str) -> list[str | int]:
    """part-2 comes before part-10."""
    return [int(chunk) if i % 2 else chunk for i, chunk in enumerate(re.split(r"([0-9]+)", path))]


def join(name: str, shards: Mapping[str, Examples]) -> Examples:
    """The keys are the files' paths within their folder."""
    first = next(iter(shards.values()))
    _check_notation(name, shards.values())
    aligned = [_aligned(shard, first) for shard in shards.values()]
    for heading in first.table.column_names:
        kinds = {shard.table[heading].type for shard in aligned} - {pa.null()}
        if len(kinds) > 1 and not any(map(pa.types.is_nested, kinds)):
            aligned = [_as_text(shard, heading) for shard in aligned]
    parts = {path: _part(path) for path in shards}
    if len(set(parts.values())) > 1:
        if unnamed := [path for path, part in parts.items() if part is None]:
            raise InputError(
                f"In {name}, some files are named after a split, but not {quoted(unnamed)}. "
                "Rename or move these, or give the files as the data, --validation and --test."
            )
        aligned = [
            each.as_part(str(part)) for each, part in zip(aligned, parts.values(), strict=True)
        ]
    return replace(Examples.joined(aligned), name=name)


def chained(name: str, shards: Sequence[Stream], needed: Collection[str]) -> Stream:
    """A column that a file lacks is empty there, unless it is `needed`. No value is changed."""
    heads = [shard.head() for shard in shards]
    _check_notation(name, [_only(head, needed) for head in heads])
    types: dict[str, set[pa.DataType]] = {}
    headings: dict[str, str] = {}
    for head in heads:
        for field in head.table.schema:
            heading = headings.setdefault(folded(field.name), field.name)
            types.setdefault(heading, set()).add(field.type)
    for head, heading in product(heads, filter(None, map(headings.get, map(folded, needed)))):
        head.require(heading)

    def column(chunk: Examples, heading: str) -> pa.ChunkedArray:
        found, (kind, *others) = chunk.find(heading), types[heading] - {pa.null()} or {pa.null()}
        cells = chunk.table[found] if found else pa.nulls(len(chunk))
        if others and not all(each in (pa.string(), pa.large_string()) for each in (kind, *others)):
            return as_json(values_of(cells))
        kind = pa.large_string() if others else kind
        return pa.nulls(len(chunk), kind) if cells.type == pa.null() else cells.cast(kind)

    def chunks() -> Iterator[Examples]:
        for chunk in (chunk for shard in shards for chunk in shard.chunks()):
            yield replace(chunk, table=pa.table({each: column(chunk, each) for each in types}))

    files = tuple(file for shard in shards for file in shard.files)
    return Stream(name, sum(shard.rows for shard in shards), chunks, files)


def _only(shard: Examples, headings: Collection[str]) -> Examples:
    return replace(shard, table=shard.table.select(list(filter(None, map(shard.find, headings)))))


def _check_notation(name: str, shards: Collection[Examples]) -> None:
    for parser in NumberParser(), DateParser():
        if len(shown := {parser.shown_in_table(shard.table) for shard in shards} - {None}) > 1:
            raise InputError(
                f"The files in {name} write numbers or dates in different ways "
                f"({listed(sorted(map(str, shown)))}). Save them alike."
            )
    if len({shard.separator for shard in shards} - {None}) > 1:
        raise InputError(f"The files in {name} have different separators. Save them alike.")


def _part(path: str) -> str | None:
    parts = [PART_NAMES[word] for word in re.findall("[a-z]+", path.lower()) if word in PART_NAMES]
    return parts[-1] if parts else None


def _aligned(shard: Examples, first: Examples) -> Examples:
    headings = first.table.column_names
    ours, theirs = ({folded(n): n for n in each.table.column_names} for each in (shard, first))
    if differing := [(ours | theirs)[key] for key in sorted(ours.keys() ^ theirs.keys())]:
        raise InputError(
            f"{first.name} and {shard.name} are not parts of one table: only one has "
            f"{quoted(differing)}. Give one file, or a folder of files with the same columns."
        )
    table = shard.table.select([shard.require(heading) for heading in headings])
    return replace(shard, table=table.rename_columns(headings))


def _as_text(shard: Examples, heading: str) -> Examples:
    place = shard.table.column_names.index(heading)
    table = shard.table.set_column(place, heading, tidy_column(shard.table[heading]))
    return replace(shard, table=table)
