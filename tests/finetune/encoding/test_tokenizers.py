import threading

import pytest
import tiktoken
from transformers import AutoTokenizer

from topwork import InputError
from topwork.finetune.backbones.text import load_tokenizer
from topwork.finetune.core import hub
from topwork.finetune.encoding import tokenizers
from topwork.finetune.encoding.tokenizers import TiktokenTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def minilm():
    return load_tokenizer(hub.fetch(MINILM, weights=False), MINILM)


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
