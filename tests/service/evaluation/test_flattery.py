"""No default makes a score look better than it is."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import f1_score

import topwork
from tests import samples
from topwork.service.report.answers import answers

RNG = np.random.default_rng(0)
TEXTS = samples.noisy(samples.texts(100), 0.7)


@pytest.mark.parametrize(
    "options", [{"epochs": 1}, {"learning_rate": 1e-6}, {"batch_size": 512}, {"l2": 1e3}]
)
def test_an_option_for_a_backbone_does_not_weaken_a_baseline(train, options):
    other = "probe" if "epochs" in options else "top"
    rows = samples.noisy(samples.texts(50), 0.2)
    usual = train(rows, methods="linear,mlp").results.scored
    beside = train(rows, methods=f"linear,mlp,{other}", **{"epochs": 1} | options).results.scored
    assert [beside[name].test for name in usual] == [each.test for each in usual.values()]


def dated(change):
    rng = np.random.default_rng(0)
    days, x = rng.permutation(600), rng.normal(size=600)
    sold = np.datetime64("2023-01-01") + days.astype("timedelta64[D]")
    return {"sold": sold, "x": x, "label": change(days, x) + rng.normal(0, 0.1, 600)}


@pytest.mark.parametrize(
    "change",
    [
        lambda days, x: x / 4 + days / 100,
        lambda days, x: np.random.default_rng(1).normal(size=600).cumsum()[days],
        lambda days, x: x * np.where(days > 470, -1, 1),
    ],
    ids=["a trend", "a random walk", "a relation that turns"],
)
def test_drifting_rows_are_split_by_time_unless_refused(train, change):
    rows = dated(change)
    run = train(rows, methods="trees")
    places = pq.read_table(run.folder / "predictions/trees.parquet")["place"].to_pylist()
    tested = rows["sold"][[int(place.split()[1]) - 1 for place in places]]
    assert set(tested) == set(np.sort(rows["sold"])[-120:])
    assert any("--random-split" in notice for notice in run.results.notices)
    refused = train(rows, methods="trees", random_split=True).results
    assert refused.recipe["time"] is None
    assert refused.scored["trees"].test["r2"].value > run.results.scored["trees"].test["r2"].value


@pytest.mark.parametrize("change", [lambda days, x: x, lambda days, x: x + (days % 7 == 0)])
def test_steady_rows_are_split_at_random(change):
    assert topwork.plan(dated(change), quiet=True).recipe["time"] is None


def test_a_date_of_birth_is_no_time_to_split_by():
    rows = dated(lambda days, x: days / 100)
    assert topwork.plan({"born": rows.pop("sold"), **rows}, quiet=True).recipe["time"] is None


LEAKS = {
    "names the label": lambda label, n: (
        f"Closed by the {samples.WORDS[label][0]} team after {n} minutes"
    ),
    "has a word for it": lambda label, n: (
        f"Sent {n} times to room {samples.WORDS[label][n % 2]} by someone"
    ),
    "is a number": lambda label, n: "gmt".index(label[0]) + n / 1000,
    "is a category": lambda label, n: f"{label[0]}{n % 2}",
}


@pytest.mark.parametrize("rows", [24, 300])
@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_a_leak_is_named_in_the_verdict_with_the_score_without_it(train, leak, rows):
    honest = TEXTS[:rows]
    cells = [leak(label, n * 37 % 300) for n, label in enumerate(honest["label"].to_pylist())]
    leaky = honest.append_column("after", [cells])
    results = train(leaky, test=None, methods="linear").results
    assert results.leak.columns == ["after"]
    assert results.leak.score.value < results.scored["linear"].test["accuracy"].value
    assert re.search(rf'"after" may give.* {results.leak.score.value:.1%}', results.verdict[1])


def test_the_score_without_a_leak_is_that_of_ignoring_it(train):
    def rows(seed):
        houses = samples.houses(300, seed)
        notes = [f"It went for ${price:,.0f}k in the end" for price in houses["price"].to_pylist()]
        return houses.append_column("notes", [notes])

    options = {"label": "price", "test": rows(1), "validation": rows(2), "methods": "linear"}
    leak = train(rows(0), **options).results.leak
    without = train(rows(0), ignore="notes", **options).results.scored["linear"]
    assert (leak.columns, leak.score.value) == (["notes"], without.test["r2"].value)


@pytest.mark.parametrize("rows", [12, 24, 300])
def test_honest_columns_are_no_leak(rows):
    table = samples.texts(rows // 3)
    for number, column in enumerate(np.random.default_rng(rows).normal(size=(8, rows))):
        table = table.append_column(f"x{number}", [column])
    assert not [n for n in topwork.plan(table, quiet=True).notices if "suspiciously" in n]


@pytest.mark.parametrize("heading", ["", "Unnamed: 0", "Unnamed: 0.1", "level_0"])
def test_a_row_index_is_never_learnt_from(heading):
    index = np.concatenate([RNG.integers(9, size=150), RNG.integers(10, 9000, size=150)])
    rows = {heading: index, "x": RNG.normal(size=300), "label": ["a"] * 150 + ["b"] * 150}
    roles = topwork.plan(rows, quiet=True).data.columns
    assert roles[heading or "column 1"] == "not used: a row index"


def test_the_tables_weigh_rows_as_the_headline_does(train):
    weights = np.where(TEXTS["label"].to_numpy() == "money", 9.0, 1.0)
    run = train(TEXTS.append_column("w", [weights]), weight="w", methods="linear")
    score = run.results.scored["linear"].test["accuracy"].value
    table = pq.read_table(run.folder / "predictions/linear.parquet").to_pandas()
    assert abs((table.label == table.prediction).mean() - score) > 0.05
    report = (run.folder / "report.md").read_text()
    assert f"| 0% | 60 | 100.0% | {score:.1%} |" in report
    assert 'weighted by "w"' in run.verdict[0]
    matrix = re.findall(r"^\| (?:garden|money|travel)((?: \| [\d.]+){3}) \|$", report, re.MULTILINE)
    counts = np.array([row.split(" | ")[1:] for row in matrix], float)
    assert counts.trace() / counts.sum() == pytest.approx(score, abs=0.01)


def test_a_rare_label_is_not_put_on_every_row_nor_averaged_without_test_rows(train):
    def rows(each, seed, rare):
        table = samples.texts(each, seed)
        labels = [[label] for label in table["label"].to_pylist()]
        for number in range(rare):
            labels[number].append(f"rare {number % 6}")
        return table.set_column(1, "label", [labels])

    test = rows(40, 1, rare=0)
    run = train(rows(100, 0, rare=30), test=test, methods="constant,linear,knn")
    for name, scored in run.results.scored.items():
        said = run.load(name).predict(test)
        assert sum("rare 0" in each for each in said) < len(test) / 4
        true, said = (
            [[label in each for label in samples.WORDS] for each in sets]
            for sets in (test["label"].to_pylist(), said)
        )
        expected = f1_score(true, said, average="macro", zero_division=0)
        assert scored.test["macro_f1"].value == pytest.approx(expected)


@pytest.mark.parametrize(("reach", "start"), [(0.02, "Yes"), (0.08, "Only roughly"), (0.197, "No")])
def test_a_wide_interval_is_not_called_trustworthy(train, reach, start):
    results = train(samples.houses(600), label="price", methods="linear", ignore="sold").results
    score = results.final_test["r2"]
    score.low, score.high = score.value - reach, score.value
    assert answers(results)[2].headline.startswith(start)


def test_different_rows_are_not_called_near_copies(train):
    """Rare categories and unknown words leave no trace in the features."""
    rng = np.random.default_rng(0)
    plans = rng.normal(size=(150, 10)).repeat(4, axis=0)
    houses = {f"x{n}": x for n, x in enumerate(plans.T)} | {"label": rng.normal(size=600)}
    houses["lot"] = rng.normal(size=600)
    texts = pa.table({"text": [f"my {n}x {n}y" for n in range(100)], "label": [*"ab"] * 50})
    for run in train(houses, methods="linear"), train(TEXTS[:40], test=texts, methods="linear"):
        assert "overlap" not in [finding.kind for finding in run.results.findings]


def test_drift_that_groups_keep_from_a_split_by_time_clouds_the_score(train):
    rows = dated(lambda days, x: days / 100) | {"shop": np.arange(600) % 12}
    results = train(rows, methods="trees", group="shop").results
    assert any(each.kind == "drift" and each.clouds_the_score for each in results.findings)
    assert not any("newest rows are held out" in notice for notice in results.notices)


def test_drift_between_two_dates_is_reported_and_not_refused(train):
    is_late, x = np.arange(200) >= 130, RNG.normal(size=200)
    export = np.where(is_late, "2024-06-01", "2024-01-01")
    run = train({"export": export, "x": x, "label": x + 5 * is_late}, methods="linear")
    assert "drift" in [finding.kind for finding in run.results.findings]
