"""One `read` for every source of rows."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from glob import glob
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.errors import (
    InputError,
    counted,
    first_line,
    is_disk_full,
    listed,
    quoted,
    suggestion,
)
from topwork.finetune.core.events import notice
from topwork.finetune.data import images
from topwork.finetune.data.cells import JSON, is_string, mask_of, tidy
from topwork.finetune.data.examples import Examples, folded
from topwork.finetune.data.readers import (
    archives,
    data_sets,
    delimited,
    image_folders,
    in_memory,
    json_rows,
    parquet,
    shards,
    workbooks,
)
from topwork.finetune.data.readers.files import MAX_CELL_CHARACTERS, File, check_width
from topwork.finetune.data.streams import Stream

PLAIN_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class Paths(tuple[str, ...]):
    """Several files of one table, or several images, as a shell gives them for a pattern."""


TABLE_READERS: dict[str, Callable[[File], Stream]] = {
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".txt": delimited.read,
    ".json": json_rows.read,
    ".jsonl": json_rows.read,
    ".ndjson": json_rows.read,
    ".parquet": parquet.read,
    ".xlsx": workbooks.read,
    ".xlsm": workbooks.read,
}
ENDINGS = (*TABLE_READERS, ".zip", ".tar", *archives.OPENERS, *images.ENDINGS)


def read(data: object, expected: Collection[str] = (), encoding: str | None = None) -> Examples:
    """Read a file, a folder or a Python object. `expected` are headings that it should have."""
    return _open(data, expected, encoding, is_streamed=False).whole()


def stream(data: object, expected: Collection[str] = (), encoding: str | None = None) -> Stream:
    """The same in chunks, in which a damaged row is marked instead of refusing the file."""
    return _open(data, expected, encoding, is_streamed=True)


def _open(
    data: object, expected: Collection[str], encoding: str | None, *, is_streamed: bool
) -> Stream:
    checked = partial(_checked, expected=expected, is_streamed=is_streamed)
    if isinstance(data, str) and data.startswith("hf://"):
        return Stream.of(checked(data_sets.read_from_hub(data)))
    if not isinstance(data, str | os.PathLike | Paths):
        return Stream.of(checked(in_memory.read(data)))
    path = Path(data[0] if isinstance(data, Paths) else data).expanduser()
    file = File(path, str(path), expected, is_streamed=is_streamed, encoding=encoding)
    with _explaining_faults(file.name):
        if isinstance(data, Paths):
            found = _read_matches(replace(file, name=listed(data, 2)), data)
        elif not path.exists() and (matches := glob(str(path), recursive=True)):  # noqa: PTH207
            found = _read_matches(file, sorted(matches, key=shards.in_order))
        else:
            found = _read_file(_existing(file))

    def chunks() -> Iterator[Examples]:
        with _explaining_faults(file.name):
            yield from found.chunks()

    return replace(found, chunks=chunks)


def _existing(file: File) -> File:
    path = file.path
    if not path.exists() and "#" in path.name:
        name, _, sheet = path.name.rpartition("#")
        file = replace(file, path=(path := path.with_name(name)), sheet=sheet)
    if not path.exists():
        nearby = [str(other) for other in path.parent.glob("*")]
        hint = suggestion(str(path), nearby) or " Check the path."
        raise InputError(f"{path} does not exist.{hint}")
    return file


@contextmanager
def _explaining_faults(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException, *archives.FAULTS) as error:
        if is_disk_full(error):
            message = f"There is no room to unpack {name}. Make some, or set TMPDIR."
            raise OSError(message) from error
        raise InputError(
            f"{name} cannot be read ({first_line(error)}). Check the file and its permissions."
        ) from error


def read_held_out(
    data: object, expected: Collection[str], part: str, encoding: str | None
) -> Examples:
    """Rows to score on. From a source that has its own splits, only the one asked for."""
    examples = read(data, expected, encoding)
    if len(set(examples.parts) - {""}) > 1:
        if part not in examples.parts:
            raise InputError(f"{examples.name} has splits, but no {part} split. Name one of them.")
        notice(f"Only the {part} split of {examples.name} is used as {part} rows.")
        examples = examples.take(np.flatnonzero(examples.parts == part))
    return examples.as_part(part)


def _read_file(file: File) -> Stream:
    ending = file.path.suffix.lower()
    if file.path.is_dir():
        return _read_folder(file)
    if ending in images.ENDINGS:
        return Stream.of(image_folders.read_image(file.path))
    if ending in archives.OPENERS:
        return _from(file, _read_file(archives.decompressed(file)))
    if ending == ".zip":
        members = archives.zip_members(file)
        if not _tables_among([member.filename for member in members], file):
            return Stream.of(image_folders.read_zip(file.path, members))
    if ending in (".zip", ".tar"):
        return _read_folder(archives.unpacked(file))
    if ending not in TABLE_READERS:
        raise InputError(
            f"{file.name} is not a kind of file that can be read. Give a folder, an archive, or a "
            f"file that ends in {listed(TABLE_READERS, len(TABLE_READERS))}."
        )
    checked = partial(_checked, expected=file.expected, is_streamed=file.is_streamed)
    return _from(file, TABLE_READERS[ending](file).map(checked))


def _from(file: File, rows: Stream) -> Stream:
    return replace(rows.map(lambda each: replace(each, path=file.path)), files=(file.path,))


def _read_folder(folder: File) -> Stream:
    if data_sets.is_saved_in(folder.path):
        saved = data_sets.read_saved(folder.path, folder.name, folder.sheet)
        return Stream.of(_checked(saved, folder.expected, folder.is_streamed))
    files, folders = image_folders.walk(folder.path)
    return _read_files(folder, folder.name, files, folders, _tables_among(files, folder))


def _read_matches(source: File, names: Sequence[str]) -> Stream:
    """As a folder that held only these. Every file that is named is read, in this order."""
    paths = [_existing(replace(source, path=Path(name))).path for name in names]
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    files: dict[str, Path] = {}
    for path in paths:
        inside = image_folders.walk(path)[0].values() if path.is_dir() else [path]
        files |= {image_folders.shown(each.absolute().relative_to(root)): each for each in inside}
    given = set(paths)
    named = [name for name, path in files.items() if path in given]
    pictures = [name for name in named if name.lower().endswith(images.ENDINGS)]
    tables = [name for name in named if not name.lower().endswith(images.ENDINGS)]
    if tables and pictures:
        raise InputError(
            f"{source.name} has both images, such as {pictures[0]}, and other files, such as "
            f"{tables[0]}. Name only one kind."
        )
    tables += _tables_among(files.keys() - set(named), source)
    return _read_files(source, os.path.relpath(root), files, [], tables)


def _read_files(
    source: File, home: str, files: dict[str, Path], folders: list[str], tables: Sequence[str]
) -> Stream:
    if not tables:
        return Stream.of(image_folders.read_folder(source.name, files, folders))
    filled = [path for path in tables if files[path].stat().st_size] or tables
    if empty := sorted(set(tables) - set(filled)):
        notice(f"Skipped {counted(len(empty), 'empty file')} of {source.name} ({listed(empty)}).")
    read = {
        path: _read_file(replace(source, path=files[path], name=f"{home}/{path}"))
        for path in filled
    }
    if source.is_streamed:
        return shards.chained(source.name, list(read.values()), source.expected)
    return Stream.of(shards.join(source.name, {path: each.whole() for path, each in read.items()}))


def _tables_among(paths: Collection[str], source: File) -> list[str]:
    """Beside images, tables are only notes, unless one of them is all that could give labels."""
    paths = [path for path in paths if not image_folders.is_clutter(path)]
    pictures = {path for path in paths if path.lower().endswith(images.ENDINGS)}
    albums = {path.rpartition("/")[0] for path in pictures}
    tables = [path for path in paths if path not in pictures and _is_table(PurePath(path.lower()))]
    gives_labels = len(albums) == len(tables) == 1 and not source.is_streamed
    return sorted(tables, key=shards.in_order) if gives_labels or not albums else []


def _is_table(path: PurePath) -> bool:
    ending = (PurePath(path.stem) if path.suffix in archives.OPENERS else path).suffix
    return ending in TABLE_READERS and ending != ".txt" and not path.name.startswith(("_", "~$"))


def _checked(examples: Examples, expected: Collection[str], is_streamed: bool) -> Examples:
    """With tidy headings and plain types, and within the limits."""
    check_width(examples.name, examples.table.num_columns)
    headings = enumerate(examples.table.column_names, start=1)
    names = [tidy(name) or f"column {number}" for number, name in headings]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{examples.name} has several columns called {quoted(repeated)}. Rename all but one."
        )
    columns = [column.cast(_plain(column.type)) for column in examples.table.columns]
    examples, needed = replace(examples, table=pa.table(columns, names)), set(map(folded, expected))
    too_long = f"over the limit of {MAX_CELL_CHARACTERS:,} characters to a cell"
    for name, column in zip(names, columns, strict=True):
        if not len(rows := _overlong(column)):
            continue
        if not is_streamed:
            raise InputError(
                f'"{name}" in {examples.name} ({examples.where(rows)}) is {too_long}. Shorten it.'
            )
        if folded(name) in needed:
            faults = dict.fromkeys(rows.tolist(), f'"{name}" is {too_long}') | examples.faults
            examples = examples.with_errors(map(faults.get, range(len(examples))))
    return examples


def _overlong(column: pa.ChunkedArray) -> np.ndarray:
    if column.nbytes <= MAX_CELL_CHARACTERS or not (is_string(column) or column.type == JSON):
        return np.zeros(0, int)
    lengths = pc.utf8_length(column.cast(pa.large_string()))
    return np.flatnonzero(mask_of(pc.greater(lengths, MAX_CELL_CHARACTERS).fill_null(False)))


def _plain(kind: pa.DataType) -> pa.DataType:
    """Polars hands over Arrow's view types, which cannot be indexed."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_plain(field.type)) for field in kind)
    if hasattr(kind, "value_field") and (inner := _plain(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return PLAIN_TYPES.get(kind, kind)
