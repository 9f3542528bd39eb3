"""Several files of one table, which may be named after their parts of the split."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from topwork.finetune.data import dates, numbers
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.data.image_folders import PART_NAMES
from topwork.finetune.data.streams import Stream
from topwork.finetune.errors import InputError, listed, quoted
from topwork.finetune.examples import Examples, folded


def in_order(path: str) -> list[str | int]:
    """part-2 comes before part-10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", path))]


def join(name: str, shards: Mapping[str, Examples]) -> Examples:
    """The keys are the files' paths within their folder."""
    aligned = list(map(_conforming(name, list(shards.values())), shards.values()))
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


def chained(name: str, shards: Sequence[Stream]) -> Stream:
    conform = _conforming(name, [shard.head() for shard in shards])

    def pieces() -> Iterator[Examples]:
        return (conform(piece) for shard in shards for piece in shard.pieces())

    files = tuple(file for shard in shards for file in shard.files)
    return Stream(name, sum(shard.rows for shard in shards), pieces, files)


def _conforming(name: str, shards: Sequence[Examples]) -> Callable[[Examples], Examples]:
    """What gives the rows of any of these the same columns, of the same types."""
    for notation in numbers.decimal_of_table, dates.order_of_table:
        if len(shown := {notation(shard.table) for shard in shards} - {None}) > 1:
            raise InputError(
                f"The files in {name} write numbers or dates in different ways "
                f"({listed(sorted(map(str, shown)))}). Save them alike."
            )
    if len({shard.separator for shard in shards} - {None}) > 1:
        raise InputError(f"The files in {name} have different separators. Save them alike.")
    schemas, types = [_aligned(shard, shards[0]).table.schema for shard in shards], {}
    for heading in schemas[0].names:
        own = [pa.schema([schema.field(heading)]) for schema in schemas]
        try:
            types[heading] = pa.unify_schemas(own, promote_options="permissive").field(0).type
        except pa.ArrowException:
            types[heading] = None

    def conform(shard: Examples) -> Examples:
        table = _aligned(shard, shards[0]).table
        columns = {
            n: table[n].cast(kind) if kind else tidy_column(table[n]) for n, kind in types.items()
        }
        return replace(shard, table=pa.table(columns))

    return conform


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
