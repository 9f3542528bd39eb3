"""JSON Lines, and JSON that holds an array of rows."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from topwork.finetune.core.errors import InputError, quoted
from topwork.finetune.data.cells import JSON, as_json, column_of
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.readers import in_memory
from topwork.finetune.data.readers.files import File, check_width
from topwork.finetune.data.streams import CHUNK_BYTES, CHUNK_ROWS, Stream

ROW = '{"text": "...", "label": "..."}'
BLOCK = 2**20
MAX_ROW_CHARACTERS = 2**28
LINES_TRIED = 3
SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    place: str
    cells: dict[str, Any]
    size: int = 0
    fault: str | None = None


def read(file: File) -> Stream:
    records = _records(file)
    if file.is_streamed:
        return _streamed(file, records)
    whole = []
    for record in records():
        if record.fault:
            raise InputError(
                f"{file.name} is damaged: {record.fault}. Each line must be one whole row, "
                f"such as {ROW}."
            )
        whole.append(record)
    table = in_memory.from_records([record.cells for record in whole])
    return Stream.of(Examples.of(file.name, table, [record.place for record in whole]))


def _records(file: File) -> Callable[[], Iterator[Record]]:
    """People give each form either ending, so the content decides."""
    with file.opened() as stream:
        first = stream.read(BLOCK).lstrip().partition("\n")[0].strip()
    if not first:
        raise InputError(f"{file.name} is empty. It needs at least one row.")
    says_lines = file.path.suffix.lower() != ".json"
    if first[0] == "[" and not (says_lines and first.endswith("]") and _has_a_row(file)):
        return lambda: _of_array(file)
    lines = list(islice(_by_line(file), 2))
    if (lines[1:] and not lines[0].fault) or (says_lines and lines[0].fault and first != "{"):
        return lambda: _by_line(file)
    rows = _of_object(file)
    return lambda: (Record(f"row {n}", _trimmed(row)) for n, row in enumerate(rows, start=1))


def _has_a_row(file: File) -> bool:
    return any(not record.fault for record in islice(_by_line(file), LINES_TRIED))


def _by_line(file: File) -> Iterator[Record]:
    with file.opened() as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                cells = json.loads(line)
                if "\\ud" in line.lower():  # Half of a pair of escapes is no character.
                    json.dumps(cells, ensure_ascii=False).encode()
            except ValueError, RecursionError:
                cells = None
            place = f"line {number}"
            if isinstance(cells, dict):
                yield Record(place, _trimmed(cells), len(line))
            else:
                yield Record(place, {}, fault=f"{place} is not a JSON object")


def _of_array(file: File) -> Iterator[Record]:
    """One row at a time, since the standard library parses only whole values."""
    decode, number = json.JSONDecoder().raw_decode, 0
    with file.opened() as stream:
        held = stream.read(BLOCK)
        start, lines_before = held.index("[") + 1, 0
        while True:
            try:
                cells, end = decode(held, _after_space(held, start))
                if (mark := held[(end := _after_space(held, end)) : end + 1]) not in (",", "]"):
                    raise json.JSONDecodeError("Expecting ',' delimiter", held, end)
            except json.JSONDecodeError as error:
                if len(held) - start > MAX_ROW_CHARACTERS or not (
                    more := stream.read(max(BLOCK, len(held) - start))
                ):
                    if not number and held[start:].strip() == "]":
                        raise _not_rows(file) from None
                    raise _not_json(file, error, lines_before) from None
                lines_before += held.count("\n", 0, start)
                held, start = held[start:] + more, 0
                continue
            except RecursionError, ValueError:
                raise _too_deep(file) from None
            if not isinstance(cells, dict):
                raise _not_rows(file)
            yield Record(f"row {(number := number + 1)}", _trimmed(cells), end - start)
            start = end + 1
            if mark == "]":
                break
        if (held[start:] + stream.read(BLOCK)).strip():
            raise InputError(f"{file.name} goes on after its array of rows. Keep one array.")


def _of_object(file: File) -> list[dict[str, Any]]:
    with file.opened() as stream:
        text = stream.read()
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        raise _not_json(file, error) from None
    except RecursionError, ValueError:
        raise _too_deep(file) from None
    if not isinstance(whole, dict):
        raise _not_rows(file)
    is_json = file.path.suffix.lower() == ".json"
    if is_json and (rows := _from_columns(whole)):
        return rows
    arrays = [name for name, value in whole.items() if _are_rows(value)]
    if len(arrays) > 1:
        raise InputError(f"{file.name} holds several arrays of rows: {quoted(arrays)}. Keep one.")
    return list(whole[arrays[0]]) if is_json and arrays else [whole]


def _streamed(file: File, records: Callable[[], Iterator[Record]]) -> Stream:
    """A first pass finds each column's type. One that has none is kept exactly, as JSON."""
    types: dict[str, pa.DataType] = {}
    rows = 0
    for run in _runs(records()):
        rows += len(run)
        names = dict.fromkeys(name for record in run for name in record.cells)
        check_width(file.name, len(types | names))
        for name in names:
            values = [record.cells.get(name) for record in run]
            column = column_of(values)
            own = column.type if repr(column.to_pylist()) == repr(values) else JSON
            types[name] = _shared_type(types.get(name, own), own)

    def chunks() -> Iterator[Examples]:
        for run in _runs(records()):
            columns = {n: _as(kind, [r.cells.get(n) for r in run]) for n, kind in types.items()}
            examples = Examples.of(file.name, pa.table(columns), [record.place for record in run])
            yield examples.with_errors(record.fault for record in run)

    return Stream(file.name, rows, chunks)


def _runs(records: Iterator[Record]) -> Iterator[list[Record]]:
    run, size = list[Record](), 0
    for record in records:
        run.append(record)
        if len(run) == CHUNK_ROWS or (size := size + record.size) > CHUNK_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


def _shared_type(ours: pa.DataType, theirs: pa.DataType) -> pa.DataType:
    """One that changes no value: they may differ only where one has seen nothing but nulls."""
    if pa.types.is_list(ours) and pa.types.is_list(theirs):
        inner = _shared_type(ours.value_type, theirs.value_type)
        return JSON if inner == JSON else pa.list_(inner)
    first, *others = {ours, theirs} - {pa.null()} or {pa.null()}
    return JSON if others else first


def _as(kind: pa.DataType, values: list[Any]) -> pa.Array:
    return as_json(values) if kind == JSON else pa.array(values, kind)


def _from_columns(whole: dict[str, Any]) -> list[dict[str, object]]:
    """Rows from an object of columns: lists, or as pandas writes them, objects by row number."""
    columns = [dict(enumerate(c)) if isinstance(c, list) else c for c in whole.values()]
    are_alike = all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns)
    if not (columns and are_alike) or any(map(_are_rows, whole.values())):
        return []
    return [{name: c[row] for name, c in zip(whole, columns, strict=True)} for row in columns[0]]


def _are_rows(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _trimmed(record: dict[str, object]) -> dict[str, object]:
    return {name.strip(): value for name, value in record.items()}


def _after_space(text: str, start: int) -> int:
    match = SPACE.match(text, start)
    return match.end() if match else start


def _not_json(file: File, error: json.JSONDecodeError, lines_before: int = 0) -> InputError:
    line = lines_before + error.lineno
    return InputError(f"{file.name} is damaged: line {line} is not JSON ({error.msg}).")


def _not_rows(file: File) -> InputError:
    return InputError(f"{file.name} is not an array of rows, such as [{ROW}].")


def _too_deep(file: File) -> InputError:
    return InputError(f"{file.name} holds JSON that is too deep or too long.")
