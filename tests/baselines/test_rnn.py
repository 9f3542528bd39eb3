import numpy as np
import pytest

import topwork
from tests import samples


def test_it_learns_word_order_and_answers_a_row_alone_as_in_a_batch(train):
    """The classes differ only in which of two words comes first."""
    rng, filler = np.random.default_rng(0), [w for words in samples.WORDS.values() for w in words]
    first, second, *filler = filler
    orders = rng.integers(2, size=300)
    texts = [
        " ".join([*rng.choice(filler, 2), a, *rng.choice(filler, rng.integers(1, 4)), b, filler[0]])
        for a, b in ([(first, second), (second, first)][order] for order in orders)
    ]
    run = train({"text": texts, "label": np.array(["ab", "ba"])[orders]}, methods="rnn", epochs=20)
    assert run.results.scored["rnn"].test["accuracy"].value > 0.95
    model, rows = topwork.load(run), [*texts[:5], "words that training never had", texts[0] * 9]
    alone = np.vstack([model.predict_proba([row]) for row in rows])
    assert alone == pytest.approx(model.predict_proba(rows), abs=1e-5)


def test_it_reads_pairs_beside_a_table_and_needs_text(train):
    rows = samples.texts(100)
    pairs = rows.append_column("other", rows["text"][::-1]).append_column("n", [np.arange(300) % 4])
    run = train(pairs, methods="rnn", epochs=5)
    assert run.results.scored["rnn"].test["accuracy"].value > 0.8
    with pytest.raises(topwork.InputError, match="no column of text"):
        train(samples.houses(), label="price", methods="rnn")


def test_it_says_when_it_truncates(train):
    notices = train(samples.texts(), methods="rnn", epochs=1, max_tokens=4).results.notices
    assert sum(notice.startswith("Truncated") for notice in notices) == 2
