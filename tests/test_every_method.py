"""The promises that hold for every method, on text and on images, with pretrained backbones."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import accuracy_score, f1_score

import topwork
from tests import samples
from topwork.finetune.data.readers import sources
from topwork.service import registry

METHODS = [n for n, m in registry.METHODS.items() if not (m.needs or m.is_on_request)]

every_method = pytest.mark.parametrize("method", METHODS)
BF16_TOLERANCE = 0.05

PREDICT_WITH_EVERY_MODEL = """
import sys, pathlib, numpy, topwork
run, data = map(pathlib.Path, sys.argv[1:])
for folder in (run / "models").iterdir():
    model = topwork.load(folder, device="cpu", precision="fp32")
    numpy.save(run / folder.name, model.predict_proba(data))
"""


@pytest.fixture(scope="module", params=["text", "image"])
def run(request):
    return request.getfixturevalue(f"{request.param}_run")


@pytest.fixture(scope="module")
def data(run):
    is_text = "text" in run.results.data.columns
    return samples.noisy(samples.texts() if is_text else samples.pictures(), 0.3)


def rows_of(run, data, part):
    return data.filter(pa.compute.equal(sources.read(run.folder / "split.csv").table["part"], part))


def load(run, method, precision="fp32"):
    return topwork.load(run.folder / "models" / method, device="cpu", precision=precision)


def saved_predictions(run, method):
    return pq.read_table(run.folder / run.results.scored[method].predictions)


@pytest.fixture(scope="module")
def elsewhere(run, data, tmp_path_factory):
    """A copy of the run, with each model's probabilities from a new process that has no Hub."""
    home = tmp_path_factory.mktemp("elsewhere")
    moved = shutil.copytree(run.folder, home / "moved")
    pq.write_table(rows_of(run, data, "test"), home / "test.parquet")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home / "empty"), "HF_HUB_CACHE": str(home)}
    command = [sys.executable, "-c", PREDICT_WITH_EVERY_MODEL, moved, home / "test.parquet"]
    hidden = run.folder.rename(run.folder.with_name("hidden"))
    try:
        subprocess.run(command, env=os.environ | offline, cwd=home, check=True)
    finally:
        hidden.rename(run.folder)
    return moved


@every_method
def test_a_moved_model_gives_the_scored_probabilities_offline_in_a_new_process(
    run, elsewhere, method
):
    scored = saved_predictions(run, method)
    expected = np.column_stack([scored[f"p_{name}"] for name in run.results.task.classes])
    np.testing.assert_allclose(np.load(elsewhere / f"{method}.npy"), expected, atol=1e-6)


@every_method
def test_the_saved_model_is_the_one_that_was_validated(run, data, method):
    validation = rows_of(run, data, "validation")
    score = accuracy_score(validation["label"], load(run, method).predict(validation))
    assert score == pytest.approx(run.results.scored[method].validation["accuracy"])


@every_method
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", BF16_TOLERANCE)])
def test_a_row_scores_the_same_alone_as_in_any_batch(run, data, method, precision, tolerance):
    model, rows = load(run, method, precision), data.column(0).to_pylist()[:6]
    alone = np.vstack([model.predict_proba([row]) for row in rows])
    np.testing.assert_allclose(model.predict_proba(rows), alone, atol=tolerance)
    np.testing.assert_allclose(model.predict_proba(rows[::-1] * 2)[:6], alone[::-1], atol=tolerance)


@every_method
def test_the_prediction_is_the_likeliest_class(run, data, method):
    model = load(run, method)
    probabilities = model.predict_proba(data[:10])
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert list(model.predict(data[:10])) == [model.classes[i] for i in probabilities.argmax(1)]


@every_method
def test_scores_are_scikit_learns_on_the_saved_predictions(run, method):
    table, scores = saved_predictions(run, method), run.results.scored[method].test
    truth, predicted = table["label"].to_pylist(), table["prediction"].to_pylist()
    assert len(truth) == run.results.rows.test
    assert scores["accuracy"].value == pytest.approx(accuracy_score(truth, predicted))
    assert scores["macro_f1"].value == pytest.approx(f1_score(truth, predicted, average="macro"))


@every_method
def test_a_model_folder_holds_no_code_and_no_absolute_path(run, method):
    files = [path for path in (run.folder / "models" / method).rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".md", ".safetensors"}
    for path in files:
        if path.name in ("model.json", "config.json"):
            assert '"/' not in json.dumps(json.loads(path.read_text()))


@pytest.mark.parametrize("method", ["top", "full"])
def test_fine_tuning_is_never_worse_than_the_probe_on_validation(run, method):
    probe, tuned = (run.results.scored[name] for name in ("probe", method))
    assert tuned.history["epochs"][0]["validation_score"] == probe.validation["accuracy"]
    assert tuned.validation["accuracy"] >= probe.validation["accuracy"]


@pytest.mark.parametrize(
    ("twenty", "backbone"),
    [
        (samples.texts(10, labels=["garden", "money"]), "short_minilm"),
        (samples.pictures(7)[:20], "short_dinov2"),
    ],
    ids=["text", "image"],
)
def test_twenty_rows_are_enough_to_train(train, twenty, backbone, request):
    results = train(twenty, backbone=request.getfixturevalue(backbone), epochs=4).results
    assert list(results.scored) == list(METHODS)
    assert results.scored[results.best].test["accuracy"].value >= 0.75


def choices(run):
    """Everything about a run that was decided, down to the saved weights."""
    made = {"best": run.best}
    for name, method in run.results.scored.items():
        manifest = json.loads((run.folder / method.model / "model.json").read_text())
        made[name] = method.validation, method.search, manifest
    return made


def test_changed_test_labels_change_no_choice(train):
    data, test = samples.noisy(samples.texts(), 0.3), samples.texts(10, seed=1)
    renamed = samples.texts(10, seed=1, labels=["money", "garden", "something new"])
    honest, changed = train(data, test=test), train(data, test=renamed)
    assert list(honest.results.scored) == list(METHODS)
    assert choices(changed) == choices(honest)
    assert changed.results.scored["linear"].test != honest.results.scored["linear"].test
    assert any("something new" in notice for notice in changed.results.notices)


def test_the_seed_alone_decides_the_results(train):
    data = samples.noisy(samples.texts(), 0.3)
    first, again, other = train(data, seed=1), train(data, seed=1), train(data, seed=2)
    assert choices(again) == choices(first) != choices(other)
    assert again.results.differences == first.results.differences


def test_a_method_trains_the_same_alone_as_after_others(train):
    data = samples.noisy(samples.texts(), 0.3)
    after_others = choices(train(data))
    for method in "mlp", "full":
        assert choices(train(data, methods=method))[method] == after_others[method], method
