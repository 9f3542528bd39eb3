"""Faults of the machine and of backbones, which no input file shows."""

import errno
import shutil
from pathlib import Path

import pytest
from huggingface_hub.utils import httpx
from transformers import AutoModelForSequenceClassification

import topwork
from tests import samples

DATA = samples.texts()


def test_a_read_only_folder_is_refused_and_its_run_is_unharmed(train, monkeypatch):
    run, mkdir = train(DATA, methods="linear"), Path.mkdir
    before = {path: path.read_bytes() for path in run.folder.rglob("*.*")}

    def read_only(path, *arguments, **options):
        if run.folder in path.parents:
            raise OSError(errno.EROFS, "Read-only file system")
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", read_only)
    with pytest.raises(topwork.InputError, match=r"cannot be written .*Read-only"):
        train(DATA, methods="knn", out=run.folder, overwrite=True)
    assert {path: path.read_bytes() for path in run.folder.rglob("*.*")} == before


@pytest.mark.parametrize(
    "error", [httpx.RemoteProtocolError("peer closed"), RuntimeError("CAS service error")], ids=str
)
def test_a_download_that_breaks_off_is_explained(train, monkeypatch, tmp_path, error):
    def broken(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", broken)
    with pytest.raises(topwork.InputError, match="could not be downloaded"):
        train(DATA, backbone="some/model", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_weights_that_were_cut_short_are_called_damaged(train, tmp_path, tiny_text_backbone):
    weights = shutil.copytree(tiny_text_backbone, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(topwork.InputError, match="are damaged"):
        train(DATA, backbone=weights.parent)


def test_a_backbones_own_head_and_labels_are_left_behind(train, tmp_path, tiny_text_backbone):
    folder = shutil.copytree(tiny_text_backbone, tmp_path / "classifier")
    labels = {
        "id2label": {0: "THEIRS", 1: "THEIRS TOO"},
        "label2id": {"THEIRS": 0, "THEIRS TOO": 1},
    }
    AutoModelForSequenceClassification.from_pretrained(folder, **labels).save_pretrained(folder)
    run = train(DATA, methods="probe", backbone=folder)
    assert run.load().classes == list(samples.WORDS)
    assert not [path for path in run.folder.rglob("*.*") if b"THEIRS" in path.read_bytes()]


def test_the_lowest_error_is_the_best(train):
    results = train(samples.houses(), label="price", metric="rmse", methods="constant,mlp").results
    mlp = results.scored["mlp"]
    assert results.best == "mlp"
    assert mlp.validation["rmse"] == pytest.approx(min(e.validation_score for e in mlp.curve))


@pytest.mark.parametrize(
    "part",
    [
        "evaluation.findings.labels.doubtful",
        "evaluation.report_samples.write",
        "report.of_run.document",
    ],
)
def test_a_failed_check_or_chart_does_not_lose_the_models(train, monkeypatch, part):
    monkeypatch.setattr(f"topwork.service.{part}", lambda *_, **__: 1 / 0)
    run = train(DATA, methods="linear")
    assert any("which failed (ZeroDivisionError" in notice for notice in run.results.notices)
    assert (run.load().predict(DATA) == DATA["label"].to_numpy()).mean() > 0.9
