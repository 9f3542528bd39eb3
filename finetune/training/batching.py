"""Which rows go into which batch."""

import numpy as np

from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.models.inference import cut

BATCHES_SORTED_TOGETHER = 50


def shuffled(inputs: Inputs, rows: Rows, size: int, rng: np.random.Generator) -> list[Rows]:
    """One epoch's batches. Where padding would cost time, rows of like length go together."""
    rows = rng.permutation(rows)
    if not inputs.is_padded:
        return cut(rows, size)
    pools = cut(rows, size * BATCHES_SORTED_TOGETHER)
    batches = [batch for pool in pools for batch in cut(pool[inputs.sizes[pool].argsort()], size)]
    return [batches[index] for index in rng.permutation(len(batches))]
