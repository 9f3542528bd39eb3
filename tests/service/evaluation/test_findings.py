"""Each finding is made when its fault is planted, and none when the data is clean."""

import csv

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw

import topwork
from tests import samples
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.features import preparation

TEXTS = samples.texts(250)


def findings(run):
    found = {finding.kind: finding.evidence for finding in run.results.findings}
    assert all(str(finding) in run.results.notices for finding in run.results.findings)
    return found


def numbers(count=1_000, width=2, seed=0):
    return {
        f"x{n}": x for n, x in enumerate(np.random.default_rng(seed).normal(size=(width, count)))
    }


def test_clean_data_gets_no_finding(train):
    assert findings(train(TEXTS, methods="linear,knn,mlp,probe")) == {}


def test_copies_and_near_copies_of_training_rows(train):
    rng = np.random.default_rng(0)
    words = [word for each in samples.WORDS.values() for word in each]
    texts = [" ".join(rng.choice(words, 14)) for _ in range(700)]
    texts[600:615] = [*texts[:5], *(f"{text} again" for text in texts[5:15])]
    data = pa.table({"text": texts, "label": [*"ab"] * 350})
    found = findings(train(data[:600], test=data[600:], methods="linear"))
    assert found["overlap"].startswith("10 of 95 test rows nearly repeat")
    assert "row 6 matches row 6 of" in found["overlap"]


def test_a_recompressed_image_is_a_near_copy(train):
    rng = np.random.default_rng(0)
    pictures = [
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype="u1")).resize((64, 64))
        for _ in range(80)
    ]
    files = [*map(samples.encoded, pictures), *(samples.encoded(p, "JPEG") for p in pictures[:4])]
    data = pa.table({"image": files, "label": [*"ab"] * 42})
    assert (
        "4 of 24 test rows nearly"
        in findings(train(data[:60], test=data[60:], methods="knn"))["overlap"]
    )


def test_shift_in_a_run_and_in_evaluate(train):
    houses, larger = samples.houses(), samples.houses(seed=1).to_pandas()
    larger["area"] += 60
    assert (
        '"area"' in findings(train(houses, label="price", test=larger, methods="linear"))["shift"]
    )
    run = train(TEXTS, methods="linear")
    other = {"text": [f"wo ist meine Karte {n}" for n in range(30)], "label": ["money"] * 30}
    assert [each.kind for each in topwork.evaluate(run, other, quiet=True).findings] == ["shift"]
    assert "overlap" in [each.kind for each in topwork.evaluate(run, TEXTS, quiet=True).findings]


@pytest.mark.parametrize(
    ("data", "label"),
    [(TEXTS, "label"), (samples.houses(), "price"), (samples.pictures(60), "label")],
    ids=["text", "table", "image"],
)
def test_random_splits_of_clean_data_are_seldom_called_shifted(data, label):
    whole, alarms = preparation.prepare(data, topwork.Recipe(label=label)), 0
    for seed in range(20):
        train, _, test = map(whole.examples.take, whole.resplit(topwork.Recipe(seed=seed)).split)
        alarms += bool(
            DataProfile.of(train, whole.roles).shifts(test.table, test.clusters, whole.roles)
        )
    assert alarms <= 2


def test_underfitting(train):
    data = numbers()
    label = np.where(data["x0"] > 0.8, 1, data["x0"] * data["x1"] > 0)
    assert "underfits" in findings(train(data | {"label": label}, methods="linear"))["underfitting"]
    assert "underfitting" not in findings(train(data | {"label": label}, methods="trees"))


def test_overfitting(train):
    data = numbers(300, width=150)
    label = data["x0"] + numbers(300, seed=1)["x0"] > 0
    assert "overfitting" in findings(train(data | {"label": label}, methods="linear", l2=1e-6))


@pytest.mark.parametrize(
    ("rate", "kind"), [(1e30, "diverged"), (0.5, "diverged"), (1e-12, "stalled")]
)
def test_training_that_diverges_or_stalls(train, rate, kind):
    data = samples.noisy(samples.texts(60), 0.2)
    assert findings(train(data, methods="linear,full", learning_rate=rate, epochs=3))[
        kind
    ].startswith("full")


def test_a_weak_score_on_images_that_were_shrunk(train):
    rng, files = np.random.default_rng(0), []
    for number in range(60):
        image = Image.new("L", (400, 400), int(rng.integers(150, 256)))
        ImageDraw.Draw(image).text(tuple(rng.integers(380, size=2)), "bd"[number % 2])
        files.append(samples.encoded(image))
    found = findings(train({"image": files, "label": [*"bd"] * 30}, methods="linear"))
    assert "400 pixels shrunk to 32" in found["shrunk images"]


def test_no_method_better_than_a_constant(train):
    assert "no signal" in findings(train(samples.noisy(TEXTS, 1.0), methods="linear,knn"))


def test_a_test_or_a_class_too_small_to_judge(train):
    found = findings(train(samples.texts(50).sort_by("label")[:110], methods="linear"))
    assert "only 22 rows" in found["small test"]
    assert found["small classes"].endswith('"travel".')


def test_outliers_that_drive_a_squared_loss(train):
    houses = samples.houses().to_pydict()
    assert "outliers" not in findings(train(houses, label="price", methods="linear"))
    houses["price"][7] *= 20
    assert "rows 8, " in findings(train(houses, label="price", methods="linear"))["outliers"]
    assert "outliers" not in findings(train(houses, label="price", methods="linear", loss="l1"))


@pytest.mark.parametrize("method", ["linear", "probe"])
def test_changed_labels_lead_the_suspects(train, method):
    data = TEXTS.to_pydict()
    data["label"][::25] = ["garden" if old == "money" else "money" for old in data["label"][::25]]
    run = train(data, methods=method, test=samples.texts(seed=1))
    with (run.folder / "suspects.csv").open() as file:
        rows = [int(row["place"].split()[1]) - 1 for row in csv.DictReader(file)]
    assert "mislabelled" in findings(run)
    assert sum(row % 25 == 0 for row in rows[:30]) >= 27


def test_leaks_reach_the_top_of_the_report(train):
    houses = samples.houses().to_pandas().assign(street=np.arange(400) % 40)
    houses["tax"] = houses["price"] + np.random.default_rng(0).normal(0, 9, 400)
    run = train(houses[:250], test=houses[250:], label="price", group="street", methods="linear")
    trust = (run.folder / "report.md").read_text().split("## ")[3]
    assert all(words in trust for words in ("With care", '"tax" alone', "groups of 150 test rows"))


def test_a_perfect_model_of_probabilities_does_not_underfit(train):
    data = numbers(width=3)
    data["label"] = 1 / (1 + np.exp(-sum(data.values()) / 2))
    assert "underfitting" not in findings(train(data, task="probability", methods="linear"))
