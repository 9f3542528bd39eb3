"""JSON Lines, and JSON that holds an array of rows."""

import json
from typing import Any

from topwork.finetune.data import in_memory
from topwork.finetune.data.files import File, lines_of, text_of
from topwork.finetune.errors import InputError, quoted
from topwork.finetune.examples import Examples

ROW = '{"text": "...", "label": "..."}'


def read(file: File) -> Examples:
    """People give both forms either ending, so the content decides."""
    text = text_of(file)
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and text.strip():
            raise InputError(
                f"{file.name} is damaged: line {error.lineno} is not JSON ({error.msg})."
            ) from None
        return _by_line(file, text)
    except (RecursionError, ValueError):
        raise InputError(f"{file.name} holds JSON that is too deep or too long.") from None
    if isinstance(whole, dict) and file.path.suffix.lower() == ".json":
        whole = _from_columns(whole) or whole
    if isinstance(whole, dict):
        arrays = [name for name, value in whole.items() if _are_rows(value)]
        if len(arrays) > 1:
            raise InputError(
                f"{file.name} holds several arrays of rows: {quoted(arrays)}. Keep one."
            )
        is_one_row = file.path.suffix.lower() != ".json" or not arrays
        whole = [whole] if is_one_row else whole[arrays[0]]
    if not _are_rows(whole):
        raise InputError(f"{file.name} is not an array of rows, such as [{ROW}].")
    return Examples.of(file.name, in_memory.from_records(list(map(_trimmed, whole))))


def _by_line(file: File, text: str) -> Examples:
    records, places = [], []
    for number, line in enumerate(lines_of(text), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{file.name} is damaged: line {number} is not a JSON object. "
                f"Each line must be one whole row, such as {ROW}."
            )
        records.append(_trimmed(record))
        places.append(f"line {number}")
    if not records:
        raise InputError(f"{file.name} is empty. It needs at least one row.")
    return Examples.of(file.name, in_memory.from_records(records), places)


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
