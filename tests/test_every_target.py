"""Every method learns every kind of target from every kind of input, and predicts it again."""

import csv
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import topwork
from tests import samples
from tests.conftest import ON_CPU
from topwork.service import registry

METHODS = [name for name, method in registry.METHODS.items() if not method.is_on_request]

TOPICS = list(samples.WORDS)


def mixed_rows(count, seed):
    """A text, an image, a number and a category, and targets that need them all."""
    rng = np.random.default_rng(seed)
    texts, pictures = samples.texts(count // 3, seed), samples.pictures(count // 3, seed)
    is_money = texts["label"].to_numpy() == "money"
    is_red, size = pictures["label"].to_numpy() == "red", rng.uniform(0, 1, count)
    shop = rng.choice(["north", "south"], count)
    total = 1.0 * is_money + is_red + 3 * size + (shop == "north")
    flags = zip(is_money, is_red, size > 0.5, strict=True)
    return {
        "text": texts["text"],
        "image": pictures["image"],
        "size": size,
        "shop": shop,
        "rare": np.where(total > 3.2, "yes", "no"),
        "tags": [
            [n for n, on in zip(["money", "red", "big"], f, strict=True) if on] for f in flags
        ],
        "price": 1e6 + 1e4 * total,
        "loss": -total,
        "chance": 1 / (1 + np.exp(2.5 - total)),
    }


class Target(NamedTuple):
    options: dict
    metric: str
    floor: float


TARGETS = {
    "yes or no": Target({"label": "rare"}, "roc_auc", 0.75),
    "label sets": Target({"label": "tags"}, "macro_f1", 0.6),
    "quantities": Target({"label": ["price", "loss"]}, "r2", 0.35),
    "bounded": Target({"label": "loss", "bounds": "-7,0", "loss": "huber"}, "r2", 0.35),
    "probability": Target({"label": "chance", "task": "probability"}, "r2", 0.35),
}
INPUTS = ["text", "image", "size", "shop"]
UNSEEN = pa.table(mixed_rows(90, seed=1))
every_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(scope="module", params=TARGETS)
def case(request, tmp_path_factory, tiny_text_backbone):
    folder, target = tmp_path_factory.mktemp("mixed"), TARGETS[request.param]
    backbones = {
        "backbone": tiny_text_backbone,
        "image_backbone": samples.random_vision_backbone(folder / "vision"),
    }
    options = ON_CPU | backbones | target.options | {"input": INPUTS, "image_size": 32}
    options |= {"epochs": 2, "batch_size": 16}
    return topwork.compare(mixed_rows(450, 0), test=UNSEEN, out=folder / "run", **options), target


@every_method
def test_it_learns_and_a_constant_does_not(case, method):
    run, target = case
    score = run.results.scored[method].test[target.metric]
    assert (score.value > target.floor) == (method != "constant")
    assert score.low <= score.value <= score.high


@every_method
def test_predict_and_evaluate_repeat_the_run(case, method):
    run, _ = case
    model, result = run.load(method), run.results.scored[method]
    predicted = model.predict_table(UNSEEN, probabilities=True)
    assert predicted == pq.read_table(
        run.folder / result.predictions, columns=predicted.column_names
    )
    assert topwork.evaluate(model, UNSEEN, quiet=True).scores == result.test
    (alone,) = model.predict_table(UNSEEN.to_pylist()[3:4], probabilities=True).to_pylist()
    for name, value in predicted.to_pylist()[3].items():
        is_number = isinstance(value, float)
        assert alone[name] == (pytest.approx(value, abs=1e-4, rel=1e-5) if is_number else value)


def test_its_report_shows_the_mistakes_and_the_confidence(case):
    page = (case[0].folder / "report.html").read_text()
    for part in "goes wrong", "Confidence", "data:image/jpeg", "Fine-tuned embeddings":
        assert part in page


def test_every_input_counts(case):
    model = case[0].load("full")
    last = model.predict_table(UNSEEN[:1]).column_names[-2]
    for place, name in enumerate(INPUTS):
        swapped = UNSEEN.set_column(place, name, UNSEEN[name][::-1])
        assert model.predict_table(swapped)[last] != model.predict_table(UNSEEN)[last]


def test_a_row_may_lack_some_inputs_but_not_all_and_a_column_may_not(case):
    model, row = case[0].load("probe"), UNSEEN.select(INPUTS).to_pylist()[0]
    rows = [row | {name: None} for name in INPUTS] + [dict.fromkeys(row), row | {"size": "large"}]
    errors = model.predict_table(rows)["error"].to_pylist()
    assert errors == [None] * 4 + ["every input is empty", '"size" is not a number']
    with pytest.raises(topwork.InputError, match='no column "shop"'):
        model.predict(UNSEEN.drop_columns("shop"))


def test_predictions_have_the_documented_columns(case, tmp_path):
    run, target = case
    topwork.predict(run, UNSEEN, keep="shop", out=tmp_path / "out.csv", quiet=True)
    table = topwork.predict(run, UNSEEN, keep="shop", quiet=True)
    label, values = target.options["label"], run.load().predict(UNSEEN)
    if label == ["price", "loss"]:
        assert table.column_names[1:4] == ["prediction_price", "low_price", "high_price"]
        assert values.mean(0) == pytest.approx([1.027e6, -2.7], rel=0.1)
    elif label == "tags":
        with (tmp_path / "out.csv").open() as file:
            assert [row["prediction"] for row in csv.DictReader(file)] == list(
                map("|".join, values)
            )
    else:
        others = ["confidence"] if label == "rare" else ["low", "high"]
        assert table.column_names == ["shop", "prediction", *others, "error"]


def test_a_plain_table_skips_the_pretrained_methods_and_reads_any_notation_later(train, tmp_path):
    run = train(samples.houses(), label="price", backbone="not used/at all")
    assert list(run.results.scored) == ["constant", "linear", "knn", "mlp", "trees"]
    assert run.results.methods["full"].error == "there is no column of text or images"
    assert run.results.scored["linear"].test["rmse"].value < 6
    assert min(each.test["r2"].value for each in list(run.results.scored.values())[1:]) > 0.6

    (tmp_path / "a.csv").write_text("area,town,sold\n100.5,Bath,2024-02-01\n")
    (tmp_path / "b.csv").write_text("Export\n\nSOLD;Note;Town;Area\n01.02.2024;x; BATH;100,5\n")
    for method in run.results.scored:
        assert len({run.load(method).predict(tmp_path / f"{n}.csv")[0] for n in "ab"}) == 1
    with pytest.raises(topwork.InputError, match="no column of text or images"):
        train(samples.houses(), label="price", methods="probe")


def test_whether_two_texts_match_can_be_learnt(train):
    first, second = samples.texts(80), samples.texts(80, seed=1)
    same = first["label"].to_numpy() == second["label"].to_numpy()
    pairs = {"question": first["text"], "answer": second["text"], "label": same}
    run = train(pairs, backbone=samples.MINILM, epochs=1, methods="linear,probe,svm,top,full")
    for name in "linear", "probe", "svm", "top", "full":
        assert run.results.scored[name].test["roc_auc"].low > 0.5, name
    joins = [run.load(name).preprocessor.parts["text"].joins_pairs for name in ("probe", "top")]
    assert joins == [False, True]
    asked = [("a rose and a tulip", "the rose seed"), ("a rose and a tulip", "the bank loan")]
    matching, other = run.load("full").predict_proba(asked)[:, 1]
    assert matching > other


def test_windows_reach_the_end_of_a_long_text(train):
    data = samples.texts().to_pydict()
    data["text"] = ["please " * 30 + text for text in data["text"]]
    cut, whole = (train(data, methods="probe", max_tokens=18, windows=n).results for n in (1, 4))
    assert cut.notices[0].startswith("Truncated 72 ")
    assert not any("Truncated" in notice for notice in whole.notices)
    assert cut.scored["probe"].test["accuracy"].value < 0.5
    assert whole.scored["probe"].test["accuracy"].value > 0.8


def test_every_method_heeds_the_weights(train):
    """Most rows lie, but they count for next to nothing."""
    honest, lying = samples.texts(30), samples.texts(60, seed=1, labels=TOPICS[1:] + TOPICS[:1])
    data = pa.concat_tables([honest, lying]).append_column("w", [[1.0] * 90 + [0.001] * 180])
    is_money = ["money" if "bank" in text else "other" for text in data["text"].to_pylist()]
    run = train(
        data.append_column("hint", [is_money]),
        weight="w",
        test=samples.texts(9, seed=2).append_column("hint", [["other"] * 27]),
    )
    for name in set(METHODS) - {"constant", "trees"}:
        assert run.results.scored[name].test["accuracy"].value > 0.7, name


@pytest.mark.parametrize("method", ["constant", "linear", "knn", "mlp", "trees"])
def test_weights_and_balanced_classes_move_the_odds(train, method):
    rng = np.random.default_rng(0)
    data = {"noise": rng.random(1_500), "label": rng.choice([*"abc"], 1_500, p=[0.7, 0.2, 0.1])}
    weighted = data | {"w": np.where(data["label"] == "c", 10, 1)}

    def odds(data, **options):
        return train(data, methods=method, **options).load().predict_proba(data).mean(0)

    assert odds(data) == pytest.approx([0.7, 0.2, 0.1], abs=0.15)
    assert odds(data, class_weight="balanced") == pytest.approx([1 / 3] * 3, abs=0.15)
    assert odds(weighted, weight="w") == pytest.approx([0.37, 0.1, 0.53], abs=0.2)


@pytest.mark.parametrize("loss", ["l1", "huber"])
def test_a_robust_loss_shrugs_off_wild_labels(train, loss):
    houses = samples.houses().to_pydict()
    houses["price"][::25] = [5_000] * 16
    options = {"label": "price", "methods": "linear,mlp,trees", "test": samples.houses(99, seed=1)}
    plain, robust = train(houses, **options), train(houses, loss=loss, **options)
    for name, result in robust.results.scored.items():
        assert result.test["mae"].value < 20 < plain.results.scored[name].test["mae"].value, name


def test_columns_of_flags_may_have_other_headings_later(train):
    houses = samples.houses().to_pandas()
    flags = houses.assign(Dear=houses.pop("price") > 230, Big=houses["area"] > 100)
    run = train(flags, label=["Dear", "Big"], methods="linear")
    renamed = flags.rename(columns={"Dear": "d", "Big": "b"})
    scores = topwork.evaluate(run, renamed, label=["d", "b"], quiet=True).scores
    assert scores["macro_f1"].value > 0.9
