from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from tests import samples
from topwork.finetune.backbones.text import load_tokenizer
from topwork.finetune.core import hub
from topwork.finetune.encoding import bags, tokenizers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def minilm():
    return load_tokenizer(hub.fetch(MINILM, weights=False), MINILM)


def test_bags_are_scikit_learns_tf_idf_of_the_training_rows(minilm, monkeypatch):
    monkeypatch.setattr(tokenizers, "TEXTS_PER_CALL", 7)
    texts = [*samples.texts(10)["text"].to_pylist(), "rose rose and unheard-of words"]
    counted = bags.count_terms(minilm, pa.table({"text": texts}))
    ours = bags.BagPreprocessor.fit(minilm, counted, np.arange(20)).weigh(counted).matrix.toarray()

    def tf_idf(analyzer, **options):
        ids = minilm.encode(texts)
        vectorizer = TfidfVectorizer(analyzer=analyzer, sublinear_tf=True, norm=None, **options)
        return vectorizer.fit(ids[:20]).transform(ids).toarray()

    pairs = tf_idf(lambda ids: list(pairwise(ids)), min_df=2)
    expected = normalize(np.hstack([tf_idf(list), bags.PAIR_WEIGHT * pairs]))
    np.testing.assert_allclose(ours, expected, atol=1e-6)
