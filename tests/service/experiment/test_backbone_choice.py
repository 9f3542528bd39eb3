import os
import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pytest
import torch

import topwork
from tests import samples
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core import catalogue, hub
from topwork.finetune.core.errors import InputError
from topwork.service.cli import main
from topwork.service.experiment import backbone_choice

MINILM = catalogue.CATALOGUE[0].name


def test_candidates_are_ranked_and_one_that_is_missing_is_skipped(train, tiny_text_backbone):
    names = [tiny_text_backbone, "no such/model", MINILM]
    run = train(samples.texts(), backbone=names, methods="probe", validation_share=0.5)
    first, second = run.results.setup.rankings["backbone"]
    assert (first.name, second.name) == (MINILM, tiny_text_backbone)
    assert first.score == run.results.scored["probe"].validation["accuracy"] > second.score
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
    assert planned.backbone == catalogue.small_and_large(use)[0].name


def test_a_gpu_gets_the_large_model_unless_it_cannot_be_downloaded(monkeypatch):
    models = {"backbone": catalogue.small_and_large("images")}
    gpu = replace(Hardware.choose("cpu"), device=torch.device("cuda"))
    monkeypatch.setattr(hub, "fetch", lambda name, weights: None)
    assert backbone_choice.at_hand(models, gpu, weights=True)["backbone"].endswith("base")

    def refuse(name, weights):
        raise InputError("No network.")

    monkeypatch.setattr(hub, "fetch", refuse)
    assert backbone_choice.at_hand(models, gpu, weights=True)["backbone"].endswith("small")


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
