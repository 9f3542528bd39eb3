"""Each shortcut gives what the plain transformers pass gives."""

import copy
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import topwork
from tests import samples
from topwork.finetune.backbones import base, text
from topwork.finetune.backbones.frozen import FrozenOutputs
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core import hub
from topwork.finetune.encoding import packing
from topwork.finetune.encoding.inputs import Augmentation
from topwork.finetune.encoding.tokens import TextPreprocessor
from topwork.finetune.models.inference import outputs_of

CPU = Hardware.choose("cpu", "fp32")
LIMIT = 24
TEXTS = [
    "My card has not arrived",
    "No",
    "Why was I charged twice for one payment, and when will the second one be refunded to me?",
    "far too long " * 30,
    "Café, 你好!",
]
ROWS = np.arange(len(TEXTS))
BACKBONES = [
    samples.MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "openai-community/gpt2",
]


def loaded(name, texts=TEXTS, limit=LIMIT):
    folder = hub.fetch(name, weights=True)
    tokenizer = text.load_tokenizer(folder, name)
    backbone, preprocessor = text.load_pretrained(folder, name, tokenizer, limit)
    inputs = preprocessor.encode(pa.table({"text": texts}))
    return backbone, backbone.adapted(inputs, CPU)


@torch.no_grad()
def plain_states(name, texts=TEXTS, limit=LIMIT):
    """One text at a time, so with no padding at all."""
    folder = hub.fetch(name, weights=True)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer(each, truncation=True, max_length=limit).input_ids for each in texts]
    return [model(torch.tensor([row])).last_hidden_state[0] for row in rows]


def batch_of(inputs, rows, augmentation=None):
    return to_device(inputs.batch(rows, augmentation), CPU.device)


def means(states):
    return torch.stack([each.mean(0) for each in states])


def assert_close(ours, plain):
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=BACKBONES)
def case(request):
    return request.param, *loaded(request.param), means(plain_states(request.param))


@pytest.fixture
def calm(monkeypatch):
    """Asks for a training batch, but with no tokens dropped."""
    monkeypatch.setattr(packing, "TOKEN_DROPOUT", 0)
    return Augmentation(np.random.default_rng(0), augment=False)


def test_padded_batches_match_the_plain_pass(case):
    _, backbone, inputs, plain = case
    assert_close(outputs_of(backbone, inputs, ROWS, CPU), plain)


@torch.no_grad()
def test_packed_batches_match_the_plain_pass(case, calm):
    _, backbone, inputs, plain = case
    batch = batch_of(inputs, ROWS, calm)
    assert len(batch.ids) < len(TEXTS)
    assert_close(backbone(batch), plain)
    with base.unfused_attention(backbone.model):
        assert_close(backbone(batch), plain)


def test_a_few_ragged_rows_are_packed_to_predict_and_give_the_same(case):
    _, backbone, inputs, plain = case
    adapted = backbone.adapted_to_predict(inputs)
    assert adapted.batch(ROWS).is_packed == inputs.can_pack
    assert_close(outputs_of(backbone, adapted, ROWS, CPU), plain)


@torch.no_grad()
def test_cached_frozen_blocks_match_the_plain_pass(case, calm):
    _, backbone, inputs, plain = case
    cache = FrozenOutputs.allocate(backbone, len(backbone.blocks) - 2, inputs, CPU)
    with cache.recording(backbone) as recording:
        outputs_of(recording, inputs, ROWS, CPU, keep=cache.keep)
    broken_below = copy.deepcopy(backbone)
    for weight in broken_below.blocks[0].parameters():
        weight.fill_(torch.nan)
    assert_close(cache.encoder(broken_below)(batch_of(cache, ROWS, calm)), plain)


@pytest.mark.parametrize(("joined", "across"), [(False, 0), (True, text.MASKED), (True, -3)])
@torch.no_grad()
def test_a_pairs_sides_are_the_plain_texts_but_for_their_attention_to_each_other(
    case, calm, joined, across, monkeypatch
):
    monkeypatch.setattr(text, "ACROSS_A_PAIR", across)
    name, backbone, _, plain = case
    tokenizer = text.load_tokenizer(hub.fetch(name, weights=True), name)
    preprocessor = TextPreprocessor(tokenizer, LIMIT, "", can_pad=True, joins_pairs=joined)
    inputs = preprocessor.encode(pa.table({"a": [TEXTS[0], TEXTS[4]], "b": TEXTS[1::-1]}))
    inputs.can_pack = True
    padded, packed = (backbone(batch_of(inputs, np.arange(2), each)) for each in (None, calm))
    assert_close(packed, padded)
    u, v = (torch.nn.functional.normalize(plain[rows]) for rows in ([0, 4], [1, 0]))
    cosine = torch.cosine_similarity(u, v)[:, None].expand_as(u)
    is_plain = padded.allclose(torch.cat([u, v, (u - v).abs(), u * v, cosine], dim=1), atol=1e-4)
    assert is_plain == (across != -3)


@torch.no_grad()
def test_windows_are_pooled_over_all_their_tokens(tiny_text_backbone):
    words = [*samples.WORDS["garden"], *samples.WORDS["money"]]
    folder = hub.fetch(tiny_text_backbone, weights=True)
    tokenizer = text.load_tokenizer(folder, "tiny")
    backbone, preprocessor = text.load_pretrained(folder, "tiny", tokenizer, 7, windows=3)
    inputs = preprocessor.encode(pa.table({"text": [" ".join(words[:n]) for n in (12, 16)]}))
    windows = [" ".join(words[start : min(start + 5, 12)]) for start in (0, 5, 10)]
    expected = torch.cat(plain_states(tiny_text_backbone, windows)).mean(0)
    assert_close(outputs_of(backbone, inputs, np.arange(2), CPU)[0], expected)
    assert inputs.truncated.tolist() == [False, True]


def test_a_long_column_crowds_out_no_other(tiny_text_backbone):
    tokenizer = text.load_tokenizer(hub.fetch(tiny_text_backbone, weights=True), "tiny")
    table = pa.table({"a": ["rose " * 50], "b": [""], "c": ["bank loan"]})
    ids = TextPreprocessor(tokenizer, 12, "", can_pad=True).encode(table).ids[:-1]
    rose, bank, loan = tokenizer.encode(["rose bank loan"])[0]
    assert [token for token in ids if token > 3] == [rose] * (12 - 2 - (ids <= 3).sum()) + [
        bank,
        loan,
    ]
    assert len(ids) == 12


def test_every_depth_of_transfer_trains_on_it(case, train, tmp_path):
    data, backbone = samples.texts(8), samples.first_blocks(case[0], tmp_path / "backbone")
    results = train(
        data, backbone=backbone, methods="probe,svm,top,full", epochs=1, validation_share=0.25
    ).results
    assert list(results.scored) == ["probe", "svm", "top", "full"]
    for name in "top", "full":
        assert results.scored[name].history["epochs"][1]["validation_score"] > 0.5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("deberta-v2", {"relative_attention": True, "position_biased_input": False}),
        ("modernbert", {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3}),
        ("albert", {}),
        ("electra", {}),
    ],
)
@torch.no_grad()
def test_other_architectures_are_packed_only_if_that_is_exact(kind, settings, calm, tmp_path):
    folder = samples.random_text_backbone(tmp_path, kind, initializer_range=0.2, **settings)
    texts = samples.texts(2)["text"].to_pylist()
    backbone, inputs = loaded(folder, texts)
    ours = backbone(batch_of(inputs, np.arange(len(texts)), calm))
    assert_close(ours, means(plain_states(folder, texts)))
    assert not (kind == "modernbert" and inputs.can_pack)


@pytest.mark.parametrize(
    ("stated", "place"),
    [({"pooling_mode_cls_token": True}, 0), ({"pooling_mode": "lasttoken"}, -1)],
)
def test_a_stated_pooling_is_used_in_either_format(stated, place, tmp_path):
    folder = samples.random_text_backbone(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(stated))
    backbone, inputs = loaded(folder)
    plain = torch.stack([states[place] for states in plain_states(folder)])
    assert_close(outputs_of(backbone, inputs, ROWS, CPU), plain)


@pytest.mark.parametrize("kind", ["convbert", "fnet", "xlnet"])
def test_a_row_scores_the_same_alone_in_unusual_architectures(kind, train, tmp_path):
    settings = {"d_head": 16} if kind == "xlnet" else {"initializer_range": 0.2}
    backbone = samples.random_text_backbone(tmp_path / "backbone", kind, **settings)
    model = train(samples.texts(), backbone=backbone, methods="probe").load()
    texts = samples.texts(2)["text"].to_pylist()
    alone = np.vstack([model.predict_proba([each]) for each in texts])
    np.testing.assert_allclose(model.predict_proba(texts), alone, atol=1e-4)
    assert alone.std(0).min() > 0.01


def test_training_only_the_tokens_that_occur_gives_the_same_table(tiny_text_backbone):
    def table_after_a_step(backbone, inputs):
        backbone(batch_of(inputs, np.arange(2)))[:, 0].sum().backward()
        torch.optim.SGD(backbone.parameters(), lr=0.1).step()

    shortened, inputs = loaded(tiny_text_backbone, ["rose bank", "hotel"])
    plain, before = copy.deepcopy(shortened), shortened.model.get_input_embeddings().weight.clone()
    table_after_a_step(plain, inputs)
    with shortened.prepared_to_train(inputs, CPU):
        assert len(shortened.model.get_input_embeddings().weight) == 6
        table_after_a_step(shortened, inputs)
    after = shortened.model.get_input_embeddings().weight
    assert not after.equal(before)
    assert_close(after, plain.model.get_input_embeddings().weight)


def test_the_token_limit_allows_for_robertas_offset(tmp_path):
    folder = samples.random_text_backbone(tmp_path, "roberta", max_position_embeddings=20)
    _, inputs = loaded(folder, ["rose " * 50, "bank"], limit=None)
    assert inputs.sizes.max() == 19
    with pytest.raises(topwork.InputError, match="at most 19 tokens"):
        loaded(folder, limit=20)
