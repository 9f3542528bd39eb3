"""The rows of one source that are fit to learn from or to score, with every omission reported."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.errors import InputError, counted, quoted
from topwork.finetune.core.events import notice, tracked
from topwork.finetune.data import image_paths, images
from topwork.finetune.data.cells import is_string, mapped, mask_of, tidy_column
from topwork.finetune.data.examples import NO_HASH, Examples, LabelledExamples, Roles, Rows, folded
from topwork.finetune.data.schema import columns
from topwork.finetune.data.schema.notation import NotationParser
from topwork.finetune.data.schema.numbers import NumberParser
from topwork.finetune.data.splits import copies

IMAGES_PER_CHECK = 2_048
UNREADABLE = "?"
DECIMALS_HASHED = 6
"""Programs write more or fewer of a fraction's last digits, and the row is still the same."""

type LabelReader = Callable[[Examples, Sequence[str], Roles], pa.Array]


def usable(
    source: Examples, roles: Roles, read_labels: LabelReader, headings: Sequence[str] = ()
) -> LabelledExamples:
    """`headings` are those of the labels, where they are not as in training."""
    if clash := [name for name in headings or roles.labels if name in roles.inputs]:
        raise InputError(f"{quoted(clash)} is an input. Give --label another column.")
    selection = columns.select(source, roles)
    names = ["label"] if source.is_folder else list(map(source.require, headings or roles.labels))
    labels = read_labels(source, names, roles)
    unlabelled = mask_of(labels.is_null())
    weights = _weights(source, roles, unlabelled)
    if unlabelled.all():
        advice = (
            "Put each image in a folder named after its class, or give a table of image paths."
            if source.is_folder
            else f"Fill in {quoted(names)}."
        )
        raise InputError(f"No row of {source.name} has a label. {advice}")
    for name in selection.in_doubt:  # It raises, with the cell and the way out.
        roles.parser(name, NotationParser).read(source, source.require(name))
    for name, rows in selection.unreadable.items():
        _report_unreadable(source, name, columns.expected_in(name, roles), rows)

    contents, is_broken = _contents(selection.table, roles)
    lacking = "no text" if set(roles.inputs.values()) == {"text"} else "no input"
    faults = {
        "no label": unlabelled,
        "no readable image": is_broken,
        lacking: selection.is_blank,
        "a weight of zero": weights == 0,
    }
    kept = np.ones(len(source), bool)
    for fault, mask in faults.items():
        if len(rows := np.flatnonzero(mask & kept)):
            if len(rows) == kept.sum():
                raise InputError(f"Every labelled row of {source.name} has {fault}. Check it.")
            count, where = counted(len(rows), "row"), source.where(rows)
            notice(f"Left out {count} of {source.name} with {fault} ({where}).")
            kept[rows] = False
    sides = [selection.table[n] for n in sorted(roles.modalities.get("table", []), key=folded)]
    rounded, groups = list(map(_rounded, sides)), _groups(source, roles)
    hashes = _row_hashes(contents, rounded)
    examples = LabelledExamples(
        **vars(source) | {"table": selection.table},
        label_column=labels if isinstance(labels, pa.ChunkedArray) else pa.chunked_array([labels]),
        weights=weights,
        source_rows=np.arange(len(source)),
        hashes=hashes,
        exact_hashes=hashes if rounded == sides else _row_hashes(contents, sides),
        content_hashes=_key_hashes(contents) if sides else hashes,
        groups=groups[0],
        path_groups=groups[1],
        clusters=np.arange(len(source)),
    )
    return examples if kept.all() else examples.take(np.flatnonzero(kept))


def unlabelled_inputs(source: Examples, roles: Roles, held_out: LabelledExamples) -> pa.Table:
    """Those that can be read. A copy of a held-out row would flatter the score."""
    selection = columns.select(source, roles)
    contents, is_broken = _contents(selection.table, roles)
    ours = _key_hashes(contents), *_groups(source, roles)
    theirs = held_out.content_hashes, held_out.groups, held_out.path_groups
    shared = [np.isin(a, b) & (a != NO_HASH) for a, b in zip(ours, theirs, strict=True)]
    faults = {
        "no readable input": is_broken | selection.is_blank,
        "a copy or a group among the held-out rows": np.any(shared, axis=0),
    }
    for fault, mask in faults.items():
        if len(rows := np.flatnonzero(mask)):
            count, where = counted(len(rows), "row"), source.where(rows)
            notice(f"Left out {count} of {source.name} with {fault} ({where}).")
    return selection.table.filter(~np.any([*faults.values()], axis=0))


def _groups(source: Examples, roles: Roles) -> tuple[np.ndarray, np.ndarray]:
    """By --group, and by --group-pattern. Later files may lack both."""
    nothing = pa.chunked_array([pa.nulls(len(source))])
    group = source.find(roles.group) if roles.group else None
    by_column = mapped(folded, tidy_column(source.table[group] if group else nothing))
    paths = columns.paths_in(source, roles) if roles.group_pattern else None
    by_path = image_paths.groups(paths or nothing, roles.group_pattern or "")
    return _key_hashes(by_column), _key_hashes(by_path)


def _key_hashes(keys: pa.Array) -> np.ndarray:
    """An empty key has no hash."""
    encoded = keys.dictionary_encode()
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    hashes = np.where(distinct == "", NO_HASH, copies.hashed(distinct + "\0"))
    return hashes[encoded.indices]


def _row_hashes(contents: pa.Array, sides: list[pa.ChunkedArray]) -> np.ndarray:
    pairs = zip(contents.to_pylist(), _joined(sides, len(contents)).to_pylist(), strict=True)
    return copies.hashed(map("\0".join, pairs))


def _rounded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A tiny number keeps four significant digits, and a whole one keeps all."""
    if not pa.types.is_floating(column.type):
        return column
    values = np.nan_to_num(column.to_numpy())
    zeros = -np.ceil(np.log10(np.abs(values).clip(1e-15, 0.01))) - 2
    scale = 10 ** (DECIMALS_HASHED + zeros)
    fractions = np.where(is_fraction := values % 1 != 0, values, 0)
    rounded = np.where(is_fraction, (fractions * scale).round() / scale, values)
    return pa.chunked_array([pa.array(rounded, mask=mask_of(column.is_null()))])


def _report_unreadable(source: Examples, name: str, expected: str, rows: Rows) -> None:
    fault = f"{source.cite(source.require(name), rows[0])}, which is not {expected}."
    if len(rows) > max(2, len(source) / 4):
        raise InputError(
            f"{fault} So it is in {counted(len(rows), 'row')}. Correct them, --ignore the column, "
            "or say how to read it with --kind."
        )
    notice(f"{fault} {counted(len(rows), 'such cell')} will count as missing.")


def _weights(source: Examples, roles: Roles, unlabelled: np.ndarray) -> np.ndarray:
    if not roles.weight:
        return np.ones(len(source))
    if not (name := source.find(roles.weight)):
        notice(f'{source.name} has no column "{roles.weight}", so its rows all count the same.')
        return np.ones(len(source))
    weights = roles.parser(roles.weight, NumberParser).read(source, name).values
    if len(wrong := np.flatnonzero(~(weights >= 0) & ~unlabelled)):
        raise InputError(f"{source.cite(name, wrong[0])}. A weight must be a number, 0 or more.")
    return weights


def _contents(table: pa.Table, roles: Roles) -> tuple[pa.Array, np.ndarray]:
    """A key that copies of a text and image share, and which images cannot be read."""
    modalities, is_broken = roles.modalities, np.zeros(len(table), bool)
    keys = [mapped(folded, table[name].combine_chunks()) for name in modalities.get("text", [])]
    for name in modalities.get("image", []):
        digests = np.array(_digests(table[name]), object)
        is_broken = (digests == UNREADABLE) & ~images.are_absent(table[name])
        keys.append(pa.array(np.where(digests == UNREADABLE, "", digests), pa.large_string()))
    return _joined(keys, len(table)), is_broken


def _joined(cells: list[pa.Array], count: int) -> pa.Array:
    """One string for each row, which is empty if all its cells are."""
    strings = [c if is_string(c) else c.cast(pa.large_string()).fill_null("") for c in cells]
    strings = strings or [pa.repeat("", count).cast(pa.large_string())]
    joined = pc.binary_join_element_wise(*strings, pa.scalar("\x1f", pa.large_string()))
    return pc.utf8_rtrim(joined, "\x1f")


def _digests(cells: pa.ChunkedArray) -> list[str]:
    def checked_digest(file: bytes) -> str:
        images.decode(file, 1)  # Only decoding shows that a file was cut short.
        return hashlib.sha256(file).hexdigest()

    return [
        UNREADABLE if isinstance(digest, images.Unreadable) else digest
        for start in tracked("checking images", range(0, len(cells), IMAGES_PER_CHECK))
        for digest in images.map_files(checked_digest, cells[start : start + IMAGES_PER_CHECK])
    ]
