"""Scores and comparisons use only rows that no model learnt from, each counted once."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import topwork
from tests import samples
from topwork.service.evaluation import pairing

TEXTS = samples.noisy(samples.texts(120, seed=1), 0.5)
FRESH = samples.noisy(samples.texts(40, seed=2), 0.5)


def saved(table, path):
    pyarrow.csv.write_csv(table, path)
    return path


def width(score):
    return score.high - score.low


def test_evaluate_leaves_out_trained_rows_and_names_their_match(train, tmp_path):
    run = train(saved(TEXTS, tmp_path / "old.csv"), methods="knn", test=FRESH[60:])
    mixed = saved(pa.concat_tables([FRESH[:60], TEXTS[7:107]]), tmp_path / "new.csv")
    found, clean = (topwork.evaluate(run, rows, quiet=True) for rows in (mixed, FRESH[:60]))
    assert (found.rows, found.trained_on, found.scores) == (60, 100, clean.scores)
    assert "line 62 matches line 9 of old.csv" in found.findings[0].evidence
    flattered = topwork.evaluate(run, mixed, include_trained=True, quiet=True)
    assert flattered.rows == 160
    assert flattered.scores["accuracy"].value > clean.scores["accuracy"].value + 0.1
    with pytest.raises(topwork.InputError, match="learnt from every row"):
        topwork.evaluate(run, TEXTS, quiet=True)


def test_a_trained_text_is_known_whatever_its_side_columns_now_say(train):
    run = train(TEXTS.append_column("age", [np.arange(360) % 7]), methods="knn")
    later = TEXTS.append_column("age", [np.arange(360) % 7 + 10])
    assert topwork.evaluate(run, later, quiet=True).rows == run.results.rows.test


@pytest.mark.parametrize("values", [2_000, 10**9])
def test_in_a_narrow_table_trained_rows_are_told_from_chance_twins(train, values):
    def table(seed):
        x = np.random.default_rng(seed).integers(values, size=600) + 0.5
        return {"x": x, "label": np.where(np.sin(x) > 0, "up", "down")}

    run = train(table(0), methods="knn")
    assert topwork.evaluate(run, table(1), quiet=True).trained_on == 0
    assert topwork.evaluate(run, table(0), quiet=True).trained_on >= 360 + 120


def test_stock_phrases_are_no_copies(train):
    phrases = samples.texts(4).take(np.arange(360) % 12)
    results = train(phrases, test=phrases[:60], methods="linear").results
    assert results.rows.test == 60
    assert "overlap" not in [finding.kind for finding in results.findings]


def test_a_given_test_loses_the_rows_that_training_has(train):
    old = train(samples.texts(40, seed=3), methods="linear")
    test = pa.concat_tables([TEXTS[:150], FRESH[:50]])
    results = train(TEXTS, test=test, methods="knn", against=old.folder).results
    assert (results.rows.test, results.rows.trained_on) == (50, 150)
    assert (results.against.rows, results.against.trained_on) == (50, 150)
    assert (
        results.scored["knn"].test
        == train(TEXTS, test=FRESH[:50], methods="knn").results.scored["knn"].test
    )
    assert (
        "Every test row was trained on" in train(TEXTS, test=TEXTS[:50], methods="knn").verdict[1]
    )


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize(
    ("label", "metric", "training", "test"),
    [
        ("label", "accuracy", TEXTS, FRESH),
        ("price", "mae", samples.houses(), samples.houses(seed=1)),
    ],
)
def test_copies_of_test_rows_do_not_narrow_an_interval(train, rows, label, metric, training, test):
    once, copied = test[:rows], pa.concat_tables([test[:rows]] * 10)
    run = train(training, label=label, test=copied, methods="linear")
    expected = width(topwork.evaluate(run, once, quiet=True).scores[metric])
    evaluated = topwork.evaluate(run, copied, quiet=True).scores[metric]
    assert width(evaluated) == pytest.approx(expected, rel=0.15)
    assert width(run.results.scored["linear"].test[metric]) == pytest.approx(expected, rel=0.15)


def test_one_row_gives_a_wide_interval_and_no_r2(train):
    run = train(samples.houses(), label="price", methods="linear")
    found = topwork.evaluate(run, samples.houses(seed=1)[:1], slice="town", quiet=True)
    assert (found.metric, "r2" in found.scores) == ("mae", False)
    assert width(found.slices["town"][0].score) > 10  # The noise has a deviation of 5.


def test_runs_are_not_paired_by_line_number(train, tmp_path):
    runs = []
    for name, rows in ("a", TEXTS), ("b", samples.noisy(samples.texts(120, seed=5), 0.5)):
        (tmp_path / name).mkdir()
        test = saved(
            rows[:100].set_column(1, "label", TEXTS[:100]["label"]), tmp_path / name / "t.csv"
        )
        runs.append(train(rows[100:], test=test, methods="linear").folder)
    assert pairing.between(*runs) is None


def test_two_versions_of_a_file_share_nearly_all_their_test_rows(train, tmp_path):
    runs, tested = [], []
    for version in TEXTS, TEXTS[3:]:
        runs.append(train(version, methods="linear").folder)
        parts = pyarrow.csv.read_csv(runs[-1] / "split.csv")["part"].to_numpy()
        tested.append(set(version["text"].to_numpy()[parts == "test"]))
    assert pairing.between(*runs).rows == len(tested[0] & tested[1]) >= len(tested[0]) - 4


def test_runs_that_read_other_columns_are_paired_by_whole_rows(train):
    houses, test = samples.houses(), samples.houses(100, seed=1)
    both, one = (
        train(houses, label="price", test=test, methods="linear", input=inputs)
        for inputs in (["area", "town"], ["area"])
    )
    found = pairing.between(both.folder, one.folder)
    scores = [run.results.refit.test["r2"].value for run in (both, one)]
    assert (found.rows, found.gain.value) == (100, pytest.approx(scores[0] - scores[1]))


def test_the_order_of_two_models_changes_only_the_sign(train):
    rows, test = (t.append_column("w", [1.0 + np.arange(len(t)) % 9]) for t in (TEXTS, FRESH))
    first = train(rows, test=test, methods="linear", weight="w")
    second = train(rows, test=test, methods="knn", input="text", metric="macro_f1")
    ahead, behind = (
        pairing.between(first.folder, second.folder),
        pairing.between(second.folder, first.folder),
    )
    assert ahead[1:] == behind[1:] == ("macro_f1", 120, True)
    assert (ahead.gain.low, ahead.gain.high) == (-behind.gain.high, -behind.gain.low)
    ours, theirs = (
        topwork.evaluate(new, test, against=old, quiet=True).against
        for new, old in ((first, second), (second, first))
    )
    assert (ours.new, ours.difference.low) == (theirs.old, -theirs.difference.high)


@pytest.mark.parametrize(("limit", "decision"), [(np.inf, "replace"), (1.05, "cannot tell")])
def test_new_classes_do_not_hide_a_loss_on_the_old_ones(train, limit, decision):
    def rows(classes, seed, limit=np.inf):
        """Past the limit, rows of the first class are labelled as the second."""
        labels = np.arange(900) % classes
        x = np.eye(5)[labels] + np.random.default_rng(seed).normal(0, 0.1, (900, 5))
        labels = np.where(x[:, 0] > limit, 1, labels)
        return {f"x{n}": column for n, column in enumerate(x.T)} | {"label": labels}

    old, new = (train(rows(*each), methods="knn") for each in ((3, 0), (5, 1, limit)))
    against = topwork.evaluate(new, rows(5, 2), against=old, quiet=True).against
    assert against.difference.low > 0
    assert against.decision == decision
    assert (against.shared_classes.rows, against.shared_classes.old) == (540, 1)


def test_rows_that_are_all_repeated_are_still_known_and_count_once(train):
    few = TEXTS[::9]
    run = train(pa.concat_tables([few] * 12), methods="linear", kind="text=text")
    found = topwork.evaluate(run, pa.concat_tables([few] * 12), quiet=True)
    assert found.rows == run.results.rows.test
    once, often = (
        topwork.evaluate(run, pa.concat_tables([FRESH[::6]] * copies), quiet=True)
        for copies in (1, 11)
    )
    assert width(often.scores["accuracy"]) == pytest.approx(width(once.scores["accuracy"]), 0.1)


@pytest.mark.parametrize(("spelling", "missed"), [("{:.15g}", 0), ("{:.10f}", 1)])
def test_a_table_is_known_after_a_program_has_rounded_it(train, spelling, missed):
    """At ten decimals, one number in 10,000 becomes a tie, and may then round the other way."""
    rng = np.random.default_rng(0)
    rows = {"a": rng.normal(size=300), "b": rng.normal(0, 500, 300), "label": rng.random(300)}
    run = train(rows, methods="linear")
    rounded = {name: list(map(spelling.format, values)) for name, values in rows.items()}
    assert topwork.evaluate(run, rounded, quiet=True).rows <= run.results.rows.test + missed
