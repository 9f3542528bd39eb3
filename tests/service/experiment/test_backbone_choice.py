import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import topwork
from tests import samples
from topwork.finetune.core import catalogue
from topwork.finetune.core.budget import UNLIMITED
from topwork.finetune.core.errors import InputError
from topwork.finetune.tasks import ValidationScore
from topwork.service.cli import main
from topwork.service.experiment import planning
from topwork.service.experiment.experiment import Sources, define
from topwork.service.experiment.ranking import Ranker

MINILM, E5 = (entry.name for entry in catalogue.small("English text"))


def test_candidates_are_ranked_and_one_that_is_missing_is_skipped(train, tiny_text_backbone):
    names = [tiny_text_backbone, "no such/model", MINILM]
    run = train(samples.texts(), backbone=names, methods="probe")
    first, second = run.results.setup.rankings["backbone"]
    assert (first.name, second.name) == (MINILM, tiny_text_backbone)
    assert first.score >= second.score
    assert run.results.backbone == MINILM
    assert any(notice.startswith("Skipped no such/model") for notice in run.results.notices)
    assert "The backbones, ranked" in (run.folder / "report.md").read_text()


def test_it_is_an_error_if_no_candidate_can_be_used(train):
    with pytest.raises(topwork.InputError, match="None of the 2 backbones"):
        train(samples.texts(), backbone="no such/model,nor this/one")


def test_a_folder_with_a_comma_in_its_name_is_one_backbone(train, tmp_path):
    folder = samples.random_text_backbone(tmp_path / "mine, final")
    results = train(samples.texts(), backbone=folder, methods="probe").results
    assert str(results.backbones["text"]) == folder


def test_the_recorded_revision_loads_again(train, text_run):
    origin = text_run.results.backbones["text"]
    assert (origin.name, len(origin.revision)) == (MINILM, 40)
    again = train(samples.texts(), backbone=str(origin), methods="probe")
    assert again.results.backbones["text"].revision == origin.revision


ENGLISH = ["Where is my card?", "refund pls", "the parcel never came", "ok", "USB-C cable 2m black"]
GERMAN = ["Wo bleibt meine Karte?", "Ich möchte mein Geld zurück", "Das Paket kam nie an"]


@pytest.mark.parametrize(
    ("texts", "use"),
    [
        (ENGLISH, "English text"),
        (["Café order for José", *ENGLISH], "English text"),
        (GERMAN, "multilingual text"),
        (["我的卡在哪里", "退款", "包裹没有到"], "multilingual text"),
        (
            ["Dónde está mi tarjeta", "Quiero un reembolso", "El paquete no llegó"],
            "multilingual text",
        ),
        ([*ENGLISH, *ENGLISH, *GERMAN], "multilingual text"),
    ],
)
def test_the_default_backbone_follows_the_language(texts, use):
    cells = [f"{texts[row % len(texts)]} {row}" for row in range(120)]
    data = pa.table({"text": cells, "label": ["a", "b"] * 60})
    planned = topwork.plan(data, input="text", device="cpu", quiet=True)
    assert planned.backbone == " or ".join(entry.name for entry in catalogue.small(use))


def reviews(count):
    """Only their tone tells the labels apart."""
    things = ["film", "soup", "hotel", "phone", "lecture", "garden", "train", "novel", "sofa"]
    tones = {
        "good": ["superb", "not bad at all", "a delight", "never dull", "worth it", "flawless"],
        "bad": ["dreadful", "not good at all", "a chore", "never fun", "a waste", "hopeless"],
    }
    rows = [(f"the {thing} was {tone}", k) for thing in things for k in tones for tone in tones[k]]
    return pa.table(dict(zip(["text", "label"], zip(*rows[:count], strict=True), strict=True)))


def test_by_default_the_small_backbones_are_ranked_and_the_first_is_used(train):
    results = train(reviews(60), backbone=None, methods="svm", input="text").results
    ranking = [each.name for each in results.setup.rankings["backbone"]]
    assert sorted(ranking) == sorted([MINILM, E5])
    assert results.backbones["text"].name == ranking[0]


@pytest.fixture
def ranked(monkeypatch):
    """The order of the catalogue's backbones, if they had these losses."""

    def ranked(losses, rows=150, device="cpu"):
        def score(_, recipe):
            if (loss := losses[recipe.backbone.split("/")[1]]) is None:
                raise InputError("No network.")
            return ValidationScore(0.5, loss, "accuracy")

        monkeypatch.setattr(Ranker, "_score", score)
        recipe = topwork.Recipe(max_tokens=256, device="cpu")
        experiment = define(Sources(samples.texts(rows // 3)), recipe, UNLIMITED, Path(), None)
        hardware = replace(experiment.hardware, device=torch.device(device))
        setup = planning.with_backbones(replace(experiment, hardware=hardware))
        return [each.name.split("/")[1] for each in setup.rankings["backbone"]]

    return ranked


@pytest.mark.parametrize(("loss", "first"), [(0.99, "all-MiniLM-L6-v2"), (0.9, "e5-small-v2")])
def test_a_slower_backbone_must_earn_its_time(ranked, loss, first):
    assert ranked({"all-MiniLM-L6-v2": 1, "e5-small-v2": loss})[0] == first


@pytest.mark.parametrize(
    ("rows", "device", "is_tried"),
    [(150, "cpu", False), (600, "cpu", True), (6_000, "cpu", False), (6_000, "cuda", True)],
)
def test_the_winners_larger_model_is_tried_on_a_small_set_or_a_gpu(ranked, rows, device, is_tried):
    losses = {"all-MiniLM-L6-v2": 1, "e5-small-v2": 0.8, "e5-base-v2": 0.6}
    assert ranked(losses, rows, device)[0] == ("e5-base-v2" if is_tried else "e5-small-v2")


def test_one_of_the_catalogue_that_cannot_be_downloaded_is_left_out(ranked):
    losses = {"all-MiniLM-L6-v2": 1, "e5-small-v2": None, "all-mpnet-base-v2": None}
    assert ranked(losses, 600) == ["all-MiniLM-L6-v2"]


@pytest.mark.parametrize("place", ["start", "end"])
def test_long_texts_are_read_whole_only_where_that_helps(train, place):
    short, rng = samples.texts(40), random.Random(0)

    def padded(text):
        first, rest = rng.choices(samples.FILLERS, k=260), " ".join([text] * 8)
        return f"{' '.join(first)} {rest}" if place == "end" else f"{rest} {' '.join(first * 4)}"

    data = short.set_column(0, "text", pa.array(map(padded, short["text"].to_pylist())))
    run = train(data, methods="svm")
    assert ("windows" in run.results.setup.options) == (place == "end")
    assert run.results.final_test["accuracy"].value > 0.9
    assert "windows" not in train(data, methods="probe", windows=1).results.setup.options


def test_the_catalogue_is_listed(capsys):
    assert main(["backbones"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for entry in catalogue.CATALOGUE:
        assert any(entry.name in line and entry.licence in line for line in lines)


OFFLINE = """
import socket, topwork
from tests import samples
socket.socket.connect = None
options = dict(methods="linear,probe", quiet=True, out=__import__("sys").argv[1], device="cpu")
for missing in {"backbone": "facebook/other"}, {"tokenizer": "o200k_base"}:
    try:
        topwork.compare(samples.texts(), **options, **missing)
    except topwork.InputError as error:
        print(error)
print(*topwork.compare(samples.texts(), tokenizer="gpt2", **options).results.scored)
"""


def test_what_was_downloaded_is_enough_with_no_network(tmp_path):
    kept = {
        k: v for k, v in os.environ.items() if not k.endswith(("_CACHE", "CACHE_DIR", "OFFLINE"))
    }
    home = kept | {"HF_HOME": str(tmp_path / "home")}
    download = ["-m", "topwork", "backbones", "download", MINILM, "--tokenizer", "gpt2"]
    subprocess.run([sys.executable, *download], env=home, check=True, capture_output=True)
    command = [sys.executable, "-c", OFFLINE, tmp_path / "run"]
    said = subprocess.check_output(command, env=home | {"HF_HUB_OFFLINE": "1"}, text=True)
    backbone, vocabulary, methods = said.splitlines()
    assert "HF_HUB_OFFLINE is set" in backbone
    assert "backbones download --tokenizer o200k_base" in vocabulary
    assert methods == "linear probe"


def test_a_class_that_only_the_validation_rows_have_does_not_stop_the_ranking(
    train, tiny_text_backbone, tmp_path
):
    names = [tiny_text_backbone, samples.random_text_backbone(tmp_path / "other")]
    validation = samples.texts(8, seed=1, labels=("garden", "money", "new"))
    results = train(samples.texts(), validation=validation, backbone=names, methods="probe").results
    assert len(results.setup.rankings["backbone"]) == 2
