"""Repeats, learning curves, slices, and one model against another."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score

import topwork
from tests import samples

OLD, NEW = samples.texts(40, seed=1), samples.texts(100, seed=2)
CONFUSED = samples.texts(40, seed=3, labels=["garden", "money", "money"])


def test_repeats_tell_the_splits_luck_from_the_trainings(train):
    options = {"label": "price", "random_split": True}
    results = train(samples.houses(), methods="linear,mlp", repeats=3, **options).results
    linear, mlp = (results.repeats[name] for name in ("linear", "mlp"))
    assert linear.seeds == [results.scored["linear"].test["r2"].value] * 3
    assert len(set(linear.splits)) == len(set(mlp.seeds)) == 3
    other = train(samples.houses(), methods="linear", seed=2, **options).results
    assert linear.splits[2] == other.scored["linear"].test["r2"].value
    assert "another split" in results.verdict[-1]


def test_a_learning_curve_rises_while_rows_are_scarce(train):
    columns = np.random.default_rng(0).normal(size=(60, 800))
    data = {f"x{n}": x for n, x in enumerate(columns)} | {"label": columns.sum(0) > 0}
    results = train(data, methods="linear", learning_curve=True).results
    curve, scores = results.learning_curve, results.learning_curve.scores["linear"]
    assert curve.rows == pytest.approx([30, 60, 120, 240, 480], abs=2)
    assert scores[0] < scores[2] < scores[4] == results.scored["linear"].test["accuracy"].value
    assert curve.last_gain.value == pytest.approx(scores[4] - scores[3])


def test_each_slice_is_scored_on_its_own_rows(train):
    test = pa.concat_tables([NEW[:60], samples.noisy(NEW[60:100], 1.0)])
    test = test.append_column("Shop", [["north"] * 30 + ["NORTH"] * 30 + ["south"] * 40])
    test = test.append_column("age", [range(100)])
    run = train(OLD, test=test, methods="linear", slice=["shop", "age"])
    north, south = run.results.slices["Shop"]
    assert (north.value, north.rows, south.rows) == ("north", 60, 40)
    assert south.score.value == accuracy_score(test["label"][60:], run.load().predict(test[60:]))
    assert [each.value for each in run.results.slices["age"]][::3] == ["0 to 24", "75 to 99"]
    assert (
        topwork.evaluate(run, test, slice=["shop", "age"], quiet=True).slices == run.results.slices
    )
    with pytest.raises(topwork.InputError, match='no column "town"'):
        train(OLD, slice="town")


def test_a_better_model_replaces_a_worse_one_that_has_other_classes(train):
    worse = train(CONFUSED, methods="linear")
    better = train(OLD, test=NEW, methods="linear", against=worse)
    against = better.results.against
    assert (against.decision, against.rows, against.worse) == ("replace", 300, [])
    assert against.old == accuracy_score(NEW["label"], worse.load().predict(NEW))
    assert against.difference.value == pytest.approx(against.new - against.old)

    back = topwork.evaluate(worse, NEW, against=better, quiet=True).against
    assert (back.decision, back.worse[0].label, back.worse[0].new_f1) == ("keep", "travel", 0)
    assert (
        topwork.evaluate(better, NEW, against=better, quiet=True).against.decision == "cannot tell"
    )


def test_rows_that_either_model_trained_on_are_left_out_of_that_test(train):
    first, second = (train(data, test=NEW[:9], methods="knn") for data in (OLD, CONFUSED))
    rows = pa.concat_tables([OLD[:7], NEW[:50], CONFUSED[:5]])
    against = topwork.evaluate(first, rows, against=second, quiet=True).against
    assert (against.rows, against.trained_on) == (50, 12)
    with pytest.raises(topwork.InputError, match="trained on every test row"):
        train(OLD, against=first)
    with pytest.raises(topwork.InputError, match="another kind of target"):
        train(samples.houses(), label="price", against=first)


def test_grouped_rows_get_a_wider_interval(train):
    houses = samples.houses(1_000).to_pandas().assign(street=np.arange(1_000) // 20)
    houses["price"] += np.random.default_rng(0).normal(0, 30, 50).repeat(20)
    options = {"label": "price", "methods": "linear", "test": houses[500:]}
    grouped, loose = (
        train(houses[:500], **options, **{role: "street"}).results.scored["linear"].test["mae"]
        for role in ("group", "ignore")
    )
    assert grouped.high - grouped.low > 2.5 * (loose.high - loose.low)


def test_the_order_of_several_labels_does_not_sway_the_decision(train):
    held_out = {"validation": samples.houses(seed=1), "test": samples.houses(seed=2)}
    options = {"methods": "linear", **held_out}
    old = train(samples.houses(), label=["price", "area"], **options)
    against = train(
        samples.houses(), label=["area", "price"], against=old, **options
    ).results.against
    assert against.old == pytest.approx(against.new)


def test_slices_of_one_label_get_a_score_that_means_something(train):
    run = train(CONFUSED, methods="linear", metric="roc_auc", slice="label")
    assert [(s.metric, s.score.value) for s in run.results.slices["label"]] == [("accuracy", 1)] * 2
