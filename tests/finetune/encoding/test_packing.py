import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from topwork.finetune.encoding.inputs import Augmentation
from topwork.finetune.encoding.packing import Tokens


@given(st.lists(st.integers(2, 90), min_size=1, max_size=40))
def test_a_packed_batch_holds_each_text_in_order_with_both_its_ends(lengths):
    texts = [list(range(100 * row + 1, 100 * row + 1 + n)) for row, n in enumerate(lengths)]
    inputs = Tokens.of(texts)
    inputs.can_pack = True
    batch = inputs.batch(
        np.arange(len(texts)), Augmentation(np.random.default_rng(0), augment=False)
    )
    for row, text in enumerate(texts):
        kept = batch.ids[batch.text == row].tolist()
        assert (kept[0], kept[-1]) == (text[0], text[-1])
        assert kept == [token for token in text if token in kept]
        assert batch.position[batch.text == row].tolist() == list(range(batch.lengths[row]))
        assert (batch.text == row).any(1).sum() == 1
