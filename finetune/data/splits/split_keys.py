"""The hash that decides a row's side of the split, in place of a shuffle.

It is of one column, which no option but the label changes. So two runs on one file share their
test rows whatever they learn from, and another spelling of the file is split alike.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.data import images
from topwork.finetune.data.cells import mapped, tidy_column
from topwork.finetune.data.examples import Examples, Roles, folded
from topwork.finetune.data.schema import kinds, numbers
from topwork.finetune.data.schema.dates import DateParser
from topwork.finetune.data.splits import copies

ROWS_SAMPLED = 5_000


def of(source: Examples, roles: Roles) -> np.ndarray | None:
    """From the first column, by name, that has at least half as many values as the most varied.

    None if that holds images, whose rows have a hash of their files already.
    """
    sample = source.table.take(np.flatnonzero(~source.is_held_out)[:ROWS_SAMPLED])
    names = sorted(set(sample.column_names) - set(roles.labels), key=folded)
    if source.is_folder or any(images.holds_images(sample[name]) for name in names):
        return None
    counts = {name: pc.count_distinct(tidy_column(sample[name])).as_py() for name in names}
    while counts:
        most = max(counts.values())
        name = next(name for name, count in counts.items() if 2 * count >= most)
        found = kinds.examine(name, sample[name], len(source))
        # A serial number may be given out again when rows are added.
        if not (found.objection or kinds.is_row_index(name, sample)):
            return None if found.kind == "image" else _hashes(source.table[name], found.kind)
        del counts[name]
    return None


def _hashes(column: pa.ChunkedArray, kind: str | None) -> np.ndarray:
    if kind not in ("number", "date"):
        return copies.hashed(mapped(folded, tidy_column(column)).to_pylist())
    dates = DateParser(DateParser().shown(column) or DateParser.CONVENTION)
    values = (dates.parse(column) if kind == "date" else numbers.parse(column)).values
    # Rounded, since programs write more or fewer of the last digits.
    mantissas, exponents = np.frexp(np.nan_to_num(values))
    return np.asarray((mantissas * 2**36).round().astype(np.int64) * 2**12 + exponents)
