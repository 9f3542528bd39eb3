"""Whether some texts are in English."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from topwork.finetune.examples import Rows

ROWS_SAMPLED, CHARACTERS_READ = 300, 300
FOREIGN_ODDS = 30
"""Against English. Slang, codes and texts of two words seldom reach it."""
MOST_FOREIGN_SHARE = 0.08


def is_english(texts: pa.Table, rows: Rows) -> bool:
    """Whether every column is, in nearly all of these rows that have any text there."""
    sample = texts.take(np.random.default_rng(0).permutation(rows)[:ROWS_SAMPLED])
    for column in sample.columns:
        cells = [cell[:CHARACTERS_READ] for cell in column.to_pylist() if cell]
        if sum(map(_is_foreign, cells)) > MOST_FOREIGN_SHARE * len(cells):
            return False
    return True


def _is_foreign(text: str) -> bool:
    chances: dict[str, float] = dict(_identifier().rank(text))
    chances.pop("zxx", None)  # Not a language at all, such as a row of codes.
    return max(chances.values()) > FOREIGN_ODDS * chances["en"]


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
