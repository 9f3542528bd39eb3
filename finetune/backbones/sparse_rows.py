"""Train only the rows of an embedding table whose tokens occur, so that AdamW updates no others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def only_rows(model: Any, ids: np.ndarray) -> Iterator[None]:
    """The table shrinks to these tokens, and is written back afterwards."""
    whole = model.get_input_embeddings().weight
    # T5 and BART hold one table in several modules.
    tables = [module for module in model.modules() if getattr(module, "weight", None) is whole]
    if not (whole.requires_grad and all(isinstance(table, nn.Embedding) for table in tables)):
        yield
        return
    # A decoder starts from a token of its own.
    if (start := getattr(model.config, "decoder_start_token_id", None)) is not None:
        ids = np.concatenate([ids, [start]])
    used = torch.from_numpy(np.unique(ids)).long().to(whole.device)
    new_id = used.new_zeros(len(whole)).index_put_((used,), torch.arange(len(used)).to(used))
    rows = nn.Parameter(whole.detach()[used])
    with ExitStack() as swaps:
        for table in tables:
            swaps.enter_context(_swapped(table, rows, new_id))
        try:
            yield
        finally:
            whole.detach()[used] = tables[0].weight.detach()


@contextmanager
def _swapped(table: nn.Embedding, rows: nn.Parameter, new_id: Tensor) -> Iterator[None]:
    whole, padding = table.weight, table.padding_idx
    table.weight, table.padding_idx = rows, None
    table.register_buffer("new_id", new_id, persistent=False)  # So that it moves with the table.
    hook = table.register_forward_pre_hook(lambda own, args: (own.get_buffer("new_id")[args[0]],))
    try:
        yield
    finally:
        hook.remove()
        del table.new_id
        table.weight, table.padding_idx = whole, padding
