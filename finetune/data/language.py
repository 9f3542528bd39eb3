"""Whether some texts are in English."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from topwork.finetune.data.examples import Rows

ROWS_SAMPLED, CHARACTERS_READ = 300, 300
FOREIGN_ODDS = 30
"""Against English. Slang, codes and texts of two words seldom reach it."""
MAX_FOREIGN_SHARE = 0.08


def is_english(texts: pa.Table, rows: Rows) -> bool:
    """Whether nearly all of these rows are. A row's columns are read together, longest first."""
    sample = texts.take(np.random.default_rng(0).permutation(rows)[:ROWS_SAMPLED]).to_pylist()
    cells = (sorted(filter(None, row.values()), key=len, reverse=True) for row in sample)
    joined = [" ".join(each)[:CHARACTERS_READ] for each in cells if each]
    return sum(map(_is_foreign, joined)) <= MAX_FOREIGN_SHARE * len(joined)


def _is_foreign(text: str) -> bool:
    chances: dict[str, float] = dict(_identifier().rank(text))
    chances.pop("zxx", None)  # Not a language at all, such as a row of codes.
    return max(chances.values()) > FOREIGN_ODDS * chances["en"]


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
