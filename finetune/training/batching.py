"""Which rows go into which batch."""

import numpy as np

from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.examples import Rows

BATCHES_SORTED_TOGETHER = 50


def shuffled(inputs: Inputs, rows: Rows, size: int, rng: np.random.Generator) -> list[Rows]:
    """One epoch's batches. Where padding would cost time, rows of like length go together."""
    rows = rng.permutation(rows)
    if not inputs.is_padded:
        return cut(rows, size)
    pools = cut(rows, size * BATCHES_SORTED_TOGETHER)
    batches = [batch for pool in pools for batch in cut(pool[inputs.sizes[pool].argsort()], size)]
    return [batches[index] for index in rng.permutation(len(batches))]


def longest_first(sizes: np.ndarray, budget: int, most_rows: int) -> list[Rows]:
    """Batches of rows of like size. Each is within the budget once padded, or has one row."""
    order = np.argsort(-sizes, kind="stable")
    batches, start = [], 0
    while start < len(order):
        count = min(most_rows, max(1, budget // sizes[order[start]]))
        batches.append(order[start : start + count])
        start += count
    return batches


def cut[Runs: (Rows, list[Rows])](items: Runs, size: int) -> list[Runs]:
    return [items[start : start + size] for start in range(0, len(items), size)]
