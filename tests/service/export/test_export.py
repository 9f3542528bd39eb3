import contextlib
import io
import json
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import topwork
from tests import samples
from topwork.service.export import parts

TEXTS = ["my bank loan", "[SEP] rose", "ferry " * 400, "Café"]
WITHOUT_TOPWORK = """
import runpy, sys
sys.modules["topwork"] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0])
"""


def in_a_new_process(words):
    return subprocess.check_output([sys.executable, "-c", WITHOUT_TOPWORK, *words], text=True)


def in_this_process(words):
    """Quicker by the imports. One test of each format shows that it needs nothing of Topwork's."""
    with mock.patch("sys.argv", words), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(words[0])
    return printed.getvalue()


def example_gives(folder, arguments, how=in_this_process):
    printed = how([str(word) for word in (folder / "example.py", *arguments)])
    rows = list(map(json.loads, printed.splitlines()))
    outputs = np.array([list(row["outputs"].values()) for row in rows])
    return list(rows[0]["outputs"]), outputs, [row["prediction"] for row in rows]


@pytest.fixture
def photos(tmp_path):
    return list(samples.write_folders(tmp_path / "photos", samples.pictures(1)).glob("*/*"))


@pytest.mark.parametrize(("form", "method"), [("sentence-transformers", "full"), ("onnx", "svm")])
def test_a_text_export_gives_the_models_probabilities(text_run, tmp_path, form, method):
    topwork.export(text_run.folder / "models" / method, format=form, out=tmp_path / "out")
    names, chances, _ = example_gives(tmp_path / "out", TEXTS, in_a_new_process)
    assert names == text_run.load().classes
    with pytest.warns(UserWarning, match="Truncated 1 text"):
        expected = text_run.load(method).predict_proba(TEXTS)
    np.testing.assert_allclose(chances, expected, atol=1e-3)


def test_transformers_loads_the_encoder_and_the_label_names(train, tmp_path):
    from transformers import AutoModel

    run = train(samples.texts(), methods="probe")
    topwork.export(run.folder, format="sentence-transformers", out=tmp_path / "out")
    labels = AutoModel.from_pretrained(tmp_path / "out").config.id2label
    assert labels == dict(enumerate(samples.WORDS))


@pytest.mark.parametrize(
    ("form", "make", "how"),
    [
        ("timm", samples.random_timm_backbone, in_a_new_process),
        ("timm", lambda folder: samples.random_timm_backbone(folder, "test_vit"), in_this_process),
        ("onnx", samples.random_vision_backbone, in_a_new_process),
    ],
)
def test_an_image_export_gives_the_models_probabilities(train, tmp_path, photos, form, make, how):
    run = train(
        samples.noisy(samples.pictures(), 0.5), backbone=make(tmp_path / "b"), methods="probe"
    )
    topwork.export(run.folder, format=form, out=tmp_path / "out")
    names, chances, _ = example_gives(tmp_path / "out", photos, how)
    assert names == run.load().classes
    np.testing.assert_allclose(chances, run.load().predict_proba(photos), atol=2e-3)


def test_an_export_of_a_quantity_gives_it_in_its_own_units(train, tmp_path):
    texts = samples.texts()["text"].to_pylist()
    data = pa.table({"text": texts, "label": [1_000.5 + len(text) for text in texts]})
    run = train(data, methods="probe", task="regression", bounds="0,2000")
    with pytest.raises(topwork.InputError, match=r"within --bounds\. Use --format onnx"):
        topwork.export(run.folder, format="sentence-transformers", out=tmp_path / "out")
    topwork.export(run.folder, format="onnx", out=tmp_path / "out")
    _, values, _ = example_gives(tmp_path / "out", texts[:3])
    np.testing.assert_allclose(values[:, 0], run.load().predict(texts[:3]), atol=0.01)


@pytest.mark.parametrize("target", ["threshold", "sets", "never negative"])
def test_the_example_decides_as_the_model_does(train, tmp_path, target):
    table = samples.noisy(samples.texts(60), 0.5)
    texts, labels = table["text"].to_pylist(), table["label"].to_pylist()
    labels, options = {
        "threshold": ([str(label == "money") for label in labels], {"min_recall": 0.95}),
        "sets": (
            [[label, *["long"] * (len(t) > 70)] for label, t in zip(labels, texts, strict=True)],
            {},
        ),
        "never negative": ([max(0, len(text) - 50.5) for text in texts], {"task": "regression"}),
    }[target]
    run = train(pa.table({"text": texts, "label": labels}), methods="probe", **options)
    topwork.export(run.folder, format="sentence-transformers", out=tmp_path / "out")
    said, expected = example_gives(tmp_path / "out", texts)[2], run.load().predict(texts)
    if target == "never negative":
        assert min(expected) == 0
        np.testing.assert_allclose(np.ravel(said), expected, atol=0.01)
    else:
        assert said == list(expected)


def test_an_int8_export_is_smaller_and_agrees(text_run, tmp_path):
    topwork.export(text_run.folder / "models/probe", format="onnx", precision="int8", out=tmp_path)
    texts = samples.texts(5, seed=3)["text"].to_pylist()
    names, chances, _ = example_gives(tmp_path, texts)
    assert [names[i] for i in chances.argmax(1)] == list(text_run.load("probe").predict(texts))
    assert (tmp_path / "model.onnx").stat().st_size < 0.7 * text_run.results.scored[
        "probe"
    ].size_bytes


@pytest.mark.parametrize(
    ("method", "form", "message"),
    [
        ("svm", "sentence-transformers", "not a linear layer. Use --format onnx"),
        ("probe", "timm", "Use --format sentence-transformers or onnx"),
        ("linear", "onnx", "No format can express"),
        ("probe", "onx", 'Did you mean "onnx"'),
    ],
)
def test_a_format_that_will_not_do_names_one_that_will(text_run, tmp_path, method, form, message):
    with pytest.raises(topwork.InputError, match=message):
        topwork.export(text_run.folder / "models" / method, format=form, out=tmp_path / "out")


def test_an_export_that_differs_from_its_model_is_not_written(train, tmp_path, monkeypatch):
    run, exact = train(samples.texts(), methods="probe"), parts.as_one_layer
    monkeypatch.setattr(
        parts, "as_one_layer", lambda model: (1.1 * exact(model)[0], exact(model)[1])
    )
    with pytest.raises(topwork.InputError, match="nothing was written"):
        topwork.export(run.folder, format="sentence-transformers", out=tmp_path / "exports/out")
    assert not list((tmp_path / "exports").iterdir())


def test_only_an_export_is_replaced_and_the_users_files_stay(train, tmp_path):
    run, options = train(samples.texts(), methods="probe"), {"format": "sentence-transformers"}
    with pytest.raises(topwork.InputError, match="no export"):
        topwork.export(run.folder, out=run.folder, overwrite=True, **options)
    topwork.export(run.folder, out=tmp_path / "out", **options)
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(topwork.InputError, match="add --overwrite"):
        topwork.export(run.folder, out=tmp_path / "out", **options)
    topwork.export(run.folder, out=tmp_path / "out", overwrite=True, **options)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
