"""A text's embedding is what sentence-transformers makes of it."""

import copy
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.nn.functional import normalize

import topwork
from tests import samples
from tests.finetune.backbones.test_text import batch_of
from topwork.finetune.backbones import text
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core import hub
from topwork.finetune.models.inference import outputs_of

CPU = Hardware.choose("cpu", "fp32")
TEXTS = ["My Bank loan", "rose", "please the hotel and my FERRY ticket again today", "tax and seed"]
ROWS = np.arange(len(TEXTS))
PROMPT = {"prompts": {"topic": "about the ", "other": "new "}, "default_prompt_name": "topic"}
EVERY_POOLING = ("lasttoken", "weightedmean", "max", "cls", "mean_sqrt_len_tokens", "mean")
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_start_token_id": 4}
TIED = {"t5": {"d_kv": 16, "d_ff": 64}, "bart": BART | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}}


def repository(folder, mode="mean", include_prompt=True, after=lambda: [], **options):
    encoder = samples.random_text_backbone(folder / "encoder", initializer_range=0.1)
    restated(folder / "encoder/tokenizer_config.json", sep_token="[SEP]")
    pooling = modules.Pooling(64, mode, include_prompt)
    chain = [modules.Transformer(encoder), pooling, *after()]
    model = SentenceTransformer(modules=chain, device="cpu", **options)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def restated(path, **settings):
    path.write_text(json.dumps(hub.read_settings(path) | settings))


def loaded(folder, name="tiny", **options):
    tokenizer = text.load_tokenizer(folder, name)
    backbone, preprocessor = text.load_pretrained(folder, name, tokenizer, None, **options)
    return backbone, backbone.adapted(preprocessor.encode(pa.table({"text": TEXTS})), CPU)


def encoded(folder, **options):
    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(TEXTS, convert_to_tensor=True, **options)


def assert_matches(folder, theirs, name="tiny", scaled=lambda vectors: vectors):
    """Padded, and packed if it can be."""
    backbone, inputs = loaded(folder, name)
    for each in inputs, backbone.adapted_to_predict(inputs):
        gap = float((scaled(outputs_of(backbone, each, ROWS, CPU)) - theirs).norm() / theirs.norm())
        assert gap < 1e-4


def two_layers(width=64):
    last = modules.Dense(24, 16, bias=False, activation_function=None)
    return [modules.Dense(width, 24), modules.Normalize(), last]


SETUPS = {
    **{mode: {"mode": mode} for mode in EVERY_POOLING},
    "several poolings": {"mode": EVERY_POOLING},
    "dense": {"after": two_layers},
    "prompt": PROMPT,
    "prompt with no default": {"prompts": PROMPT["prompts"]},
    "prompt not pooled": PROMPT | {"mode": EVERY_POOLING, "include_prompt": False},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_its_modules_and_prompt_are_applied(setup, tmp_path):
    folder = repository(tmp_path, **SETUPS[setup])
    assert_matches(folder, encoded(folder))


def test_the_older_format_is_read_with_its_lower_casing_and_its_weights(tmp_path):
    folder = repository(tmp_path, ("max", "mean"), after=lambda: [modules.Dense(128, 16)])
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags | {"embedding_dimension": 64}))
    restated(folder / "sentence_bert_config.json", do_lower_case=True)
    weights = folder / "2_Dense/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert_matches(folder, encoded(folder))


def test_the_default_backbone_differs_only_in_length():
    folder = hub.fetch("sentence-transformers/all-MiniLM-L6-v2", weights=True)
    assert_matches(folder, encoded(folder), scaled=normalize)
    assert outputs_of(*loaded(folder), ROWS, CPU).norm(dim=1).min() > 2


@pytest.mark.parametrize(
    ("name", "card", "prompt"),
    [
        ("intfloat/multilingual-e5-base@main", "", "query: "),
        ("my-copy", '# Each input text should start with "query: " or "passage: ".', "query: "),
        ("intfloat/multilingual-e5-large-instruct", "", ""),
        ("runs/3fe5-bert", "It beats e5-small-v2.", ""),
    ],
)
def test_e5_is_known_by_its_name_or_its_model_card(
    name, card, prompt, tiny_text_backbone, tmp_path
):
    folder = shutil.copytree(tiny_text_backbone, tmp_path / "copy")
    (folder / "README.md").write_text(card)
    assert_matches(folder, encoded(folder, prompt=prompt), name)


def test_deberta_is_read_from_its_sentencepiece_file_alone(tmp_path):
    samples.random_text_backbone(tmp_path, "deberta-v2", vocab_size=64)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(samples.texts()["text"].to_pylist() + TEXTS * 9),
        model_writer=(file := io.BytesIO()),
        vocab_size=60,
        minloglevel=2,
        **{"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3},
        **{"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    )
    (tmp_path / "spm.model").write_bytes(file.getvalue())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(TEXTS)
    assert text.load_tokenizer(tmp_path, "tiny").encode(TEXTS) == theirs
    assert_matches(tmp_path, encoded(tmp_path))


@pytest.mark.parametrize("kind", TIED)
def test_a_tied_table_learns_as_it_would_whole_and_is_saved(kind, tmp_path):
    def after_a_step(backbone):
        backbone(batch_of(inputs, ROWS))[:, 0].sum().backward()
        torch.optim.SGD(backbone.parameters(), lr=0.01).step()

    samples.random_text_backbone(tmp_path, kind, **TIED[kind])
    assert_matches(tmp_path, encoded(tmp_path))
    backbone, inputs = loaded(tmp_path)
    plain, before = copy.deepcopy(backbone), backbone.model.get_input_embeddings().weight.clone()
    after_a_step(plain)
    with backbone.prepared_to_train(inputs, CPU):
        assert len(backbone.model.get_input_embeddings().weight) < len(before) / 2
        after_a_step(backbone)
    expected = plain.model.get_input_embeddings().weight.detach()
    reloaded = text.TextBackbone.load(tmp_path / "saved", backbone.save(tmp_path / "saved"))
    for each in backbone, reloaded:
        tables = [
            m.weight for m in each.modules() if getattr(m, "num_embeddings", 0) == len(before)
        ]
        assert len(tables) > 1
        gap = max((table - expected).norm() / (before - expected).norm() for table in tables).item()
        assert gap < 1e-4


@pytest.fixture(scope="module")
def elaborate(tmp_path_factory):
    options = SETUPS["prompt not pooled"] | {"after": lambda: two_layers(6 * 64)}
    folder = repository(tmp_path_factory.mktemp("elaborate"), **options)
    restated(folder / "sentence_bert_config.json", do_lower_case=True)
    return folder


def test_every_method_keeps_the_modules_when_saved(elaborate, train, keep_last_epoch):
    held, methods = samples.texts(5, seed=1), ["probe", "top", "lora", "full", "distil", "scratch"]
    options = {"validation": held, "test": held, "epochs": 1}
    run = train(samples.texts(8), backbone=elaborate, methods=",".join(methods), **options)
    assert set(run.results.scored) == set(methods), run.results.methods
    for method in run.results.scored.values():
        assert method.test["accuracy"].value == method.validation["accuracy"]
    probe, full = (run.load(each).network.encoder.backbones["text"] for each in ("probe", "full"))
    reloaded = outputs_of(probe, loaded(elaborate)[1], ROWS, CPU)
    torch.testing.assert_close(reloaded, encoded(elaborate))
    assert not probe.projection[0].linear.weight.equal(full.projection[0].linear.weight)


def test_exports_keep_the_modules(elaborate, train, tmp_path):
    run = train(samples.noisy(samples.texts(), 0.5), backbone=elaborate, methods="probe")
    topwork.export(run.folder, format="onnx", out=tmp_path / "onnx")  # It checks its own outputs.
    topwork.export(run.folder, format="sentence-transformers", out=tmp_path / "out")
    chances = encoded(tmp_path / "out").softmax(1)
    np.testing.assert_allclose(chances, run.load().predict_proba(TEXTS), atol=1e-4)
    assert_matches(tmp_path / "out", encoded(elaborate))  # As a backbone, it has no head.


def test_a_prompt_that_is_not_pooled_cannot_be_read_in_windows(elaborate):
    with pytest.raises(topwork.InputError, match="Leave out --windows"):
        loaded(elaborate, windows=2)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "Normalize", "LayerNorm", "its LayerNorm module"),
        ("modules.json", '.Pooling"', '.SpladePooling"', "Transformer and SpladePooling"),
        ("modules.json", '"2_Dense"', '"../2_Dense"', "another folder"),
        ("1_Pooling/config.json", '"max"', '"median"', "no median pooling"),
        ("2_Dense/config.json", "torch.nn.modules.activation", "theirs", "with theirs.Tanh"),
        ("2_Dense/config.json", "{", '{"use_residual": true,', "more than a layer"),
        ("sentence_bert_config.json", "feature-extraction", "fill-mask", "set up for fill-mask"),
        ("sentence_bert_config.json", '"text"', '"message"', "chat template"),
        ("config_sentence_transformers.json", "{", '{"truncate_dim": 8,', "truncate_dim"),
    ],
)
def test_what_cannot_be_matched_is_refused(elaborate, train, tmp_path, file, old, new, message):
    path = shutil.copytree(elaborate, tmp_path / "copy") / file
    path.write_text(path.read_text().replace(old, new, 1 if old == "{" else -1))
    with pytest.raises(topwork.InputError, match=message):
        train(samples.texts(8), backbone=tmp_path / "copy", methods="probe")
