import threading
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize
from transformers import AutoTokenizer

from tests import samples
from topwork import InputError
from topwork.finetune.core import hub
from topwork.finetune.encoding import bags, tokenizers
from topwork.finetune.encoding.inputs import Augmentation
from topwork.finetune.encoding.packing import Tokens
from topwork.finetune.encoding.tokenizers import BackboneTokenizer, TiktokenTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def minilm():
    return BackboneTokenizer.of_backbone(hub.fetch(MINILM, weights=False), MINILM)


@given(st.lists(st.integers(2, 90), min_size=1, max_size=40))
def test_a_packed_batch_holds_each_text_in_order_with_both_its_ends(lengths):
    texts = [list(range(100 * row + 1, 100 * row + 1 + n)) for row, n in enumerate(lengths)]
    inputs = Tokens.of(texts)
    inputs.can_pack = True
    lines = inputs.batch(
        np.arange(len(texts)), Augmentation(np.random.default_rng(0), augment=False)
    )
    for row, text in enumerate(texts):
        kept = lines.ids[lines.text == row].tolist()
        assert (kept[0], kept[-1]) == (text[0], text[-1])
        assert kept == [token for token in text if token in kept]
        assert lines.position[lines.text == row].tolist() == list(range(lines.lengths[row]))
        assert (lines.text == row).any(1).sum() == 1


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


def test_the_baselines_read_past_a_tokenizers_own_limit(minilm):
    assert len(minilm.encode(["word " * 1_000])[0]) == 1_000


def test_a_text_that_spells_a_special_token_is_only_text(minilm):
    assert not {101, 102} & set(minilm.encode(["[CLS] and [SEP]"])[0])
    assert 50256 not in TiktokenTokenizer.named("gpt2").encode(["<|endoftext|>"])[0]


def test_tiktokens_gpt2_gives_the_same_ids_as_transformers_after_saving(tmp_path):
    TiktokenTokenizer.named("gpt2").save(tmp_path)
    texts = ["Hello, world!  It's 2 o'clock.", "naïve 你好\n"]
    expected = AutoTokenizer.from_pretrained("openai-community/gpt2")(texts).input_ids
    assert tokenizers.load_tokenizer(tmp_path).encode(texts) == expected


@pytest.fixture(autouse=True)
def _no_kept_vocabularies(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))


def test_a_model_name_stands_for_its_encoding_which_is_downloaded_once(monkeypatch):
    def bytes_only(name):
        ranks = {bytes([byte]): byte for byte in range(256)}
        return tiktoken.Encoding(name, pat_str=".", mergeable_ranks=ranks, special_tokens={})

    asked = []
    monkeypatch.setattr(tiktoken, "get_encoding", lambda n: asked.append(n) or bytes_only(n))
    assert TiktokenTokenizer.named("gpt-4o").encode(["hi"]) == [[104, 105]]
    assert TiktokenTokenizer.named("o200k_base").encode(["hi"]) == [[104, 105]]
    assert asked == ["o200k_base"]


def test_a_vocabulary_download_that_hangs_is_given_up(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: release.wait())
    monkeypatch.setattr(tokenizers, "DOWNLOAD_SECONDS", 0.01)
    with pytest.raises(InputError, match=r"o200k_base.*could not be downloaded"):
        TiktokenTokenizer.named("o200k_base")
    release.set()
