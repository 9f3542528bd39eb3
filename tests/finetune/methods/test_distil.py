import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score

import topwork
from tests import samples
from topwork.finetune.methods import distil, fine_tuning, full

TEXTS, PICTURES = samples.texts(50), samples.pictures(40)


@pytest.mark.parametrize(
    ("data", "make"),
    [
        (TEXTS, samples.random_text_backbone),
        (TEXTS, lambda folder: samples.random_text_backbone(folder, "distilbert")),
        (PICTURES, samples.random_vision_backbone),
        (PICTURES, lambda folder: samples.random_timm_backbone(folder, "test_vit")),
    ],
    ids=["bert", "distilbert", "dinov2", "timm"],
)
def test_the_saved_student_has_fewer_blocks_and_learns(train, tmp_path, data, make):
    options = {"validation": data[:30], "test": data[:30], "student_blocks": 2, "epochs": 4}
    run = train(data[30:], backbone=make(tmp_path / "b"), methods="distil", **options)
    (backbone,) = run.load().network.encoder.backbones.values()
    assert len(backbone.blocks) == 2
    student = run.results.scored["distil"]
    score = accuracy_score(data[:30]["label"], run.load().predict(data[:30]))
    assert score == pytest.approx(student.validation["accuracy"])
    assert score > 0.7


def test_full_is_trained_once_and_the_verdict_is_not_about_the_student(train, monkeypatch):
    calls = []
    monkeypatch.setattr(full, "fine_tune", lambda *a: calls.append(1) or fine_tuning.fine_tune(*a))
    results = train(TEXTS, methods="probe,full,distil", epochs=1, student_blocks=2).results
    assert len(calls) == 1
    assert results.differences["fine-tuning"].method == "full"


def test_unlabelled_rows_are_learnt_from_unless_they_are_held_out(train, monkeypatch):
    test, more = samples.texts(5, seed=1), samples.texts(30, seed=2)
    unlabelled = pa.concat_tables([more, test]).select(["text"])
    options = {"test": test, "methods": "distil", "epochs": 2, "refit": True}
    taught, loop = [], distil.train
    monkeypatch.setattr(distil, "train", lambda *a, **k: taught.append(a[1]) or loop(*a, **k))
    run = train(TEXTS, unlabelled=unlabelled, **options)
    assert any("15 rows" in n and "held-out" in n for n in run.results.notices)
    rows = [run.results.rows.train + len(more), len(TEXTS) + len(more)]
    assert [len(fit_data.split.train) for fit_data in taught] == rows


def test_what_cannot_be_distilled_is_refused_before_training(train, tmp_path):
    with pytest.raises(topwork.InputError, match="Lower --student-blocks"):
        train(TEXTS, methods="distil", student_blocks=3)
    with pytest.raises(topwork.InputError, match="Use a plain transformer"):
        train(PICTURES, methods="distil", backbone=samples.random_timm_backbone(tmp_path / "b"))
    with pytest.raises(topwork.InputError, match="for distil alone"):
        train(TEXTS, unlabelled=TEXTS)


@pytest.mark.usefixtures("brief_baselines")
@pytest.mark.parametrize("target", ["quantity", "sets"])
def test_the_methods_on_request_learn_other_targets(train, target):
    labels = TEXTS["label"].to_pylist()
    cells = [len(each) * 1.5 if target == "quantity" else [each, "any"] for each in labels]
    data = pa.table({"text": TEXTS["text"], "label": cells})
    task = {"quantity": "regression", "sets": "multilabel"}[target]
    options = {"task": task, "epochs": 8, "batch_size": 16, "student_blocks": 2}
    run = train(data, methods="constant,lora,distil,scratch", **options)
    floor, *scores = (each.test[run.results.metric].value for each in run.results.scored.values())
    assert len(scores) == 3
    assert min(scores) > floor + 0.1
