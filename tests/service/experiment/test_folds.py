from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import topwork
from tests import samples
from topwork.finetune.data.splits.holdout import make_split
from topwork.service.experiment import reruns

DATA = samples.noisy(samples.texts(40), 0.3)


@given(st.lists(st.integers(0, 30), min_size=40, max_size=90), st.integers(2, 5), st.integers(0, 9))
def test_each_row_is_tested_once_with_its_group_unless_its_class_has_no_other(groups, count, seed):
    groups = np.array([*groups, 99, 99])
    strata, rows = np.where(groups == 99, 3, groups % 3), np.arange(len(groups))
    assume(all(len(set(groups[strata == each])) >= 4 for each in range(3)))
    recipe, parts = topwork.Recipe(folds=count, seed=seed), np.full(len(rows), "")
    splits = [make_split(strata, groups, parts, rows + 1, recipe, fold=n) for n in range(count)]
    assert sorted(np.concatenate([split.test for split in splits])) == list(rows[:-2])
    for train, validation, test in splits:
        assert sorted([*train, *validation, *test]) == list(rows)
        assert not set(groups[test]) & set(groups[[*train, *validation]])
        assert set(strata[train]) == set(strata)


def test_the_pooled_scores_are_those_of_each_folds_own_models(train, monkeypatch):
    others, rerun = [], reruns.rerun
    monkeypatch.setattr(reruns, "rerun", lambda *args: others.append(rerun(*args)) or others[-1])
    run = train(DATA, folds=3, methods="linear,probe")
    results, folds = run.results, run.results.folds
    assert folds.rows == len(DATA) == results.rows.test + sum(len(o.dataset.test) for o in others)
    assert folds.chosen == [results.best, *(other.best for other in others)]

    def right(methods):
        first = pq.read_table(run.folder / f"predictions/{methods[0]}.parquet").to_pydict()
        later = (other.on_test(name) for other, name in zip(others, methods[1:], strict=True))
        count = np.equal(first["label"], first["prediction"]).sum()
        return (count + sum((each.decisions == each.targets).sum() for each in later)) / len(DATA)

    assert folds.score.value == pytest.approx(right(folds.chosen))
    assert folds.scores["linear"].value == pytest.approx(right(["linear"] * 3))
    gain = right(["probe"] * 3) - right(["linear"] * 3)
    assert results.differences["pretraining"].value == pytest.approx(gain)
    alone = results.scored["linear"].test["accuracy"]
    assert folds.scores["linear"].high - folds.scores["linear"].low < alone.high - alone.low
    assert "Over all the folds" in (run.folder / "report.md").read_text()
    assert not any("--folds" in sentence for sentence in [*run.verdict, *results.notices])


def test_quantities_are_pooled_on_one_scale(train):
    folds = train(samples.houses(120), label="price", methods="linear", folds=4).results.folds
    assert folds.rows == 120
    assert folds.score.value > 0.95


def test_the_verdict_suggests_folds_only_where_they_can_be_used(train):
    def suggests(**options):
        verdict = train(DATA, methods="linear,probe", **options).verdict
        assert any("cannot tell" in sentence for sentence in verdict)
        return any("--folds 5" in sentence for sentence in verdict)

    assert suggests()
    assert not suggests(test=samples.noisy(samples.texts(8, seed=1), 0.3))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"test": samples.texts(5, seed=1)}, "a given test or validation set"),
        ({"test_share": 0.3}, "--test-share"),
        ({"time": "day"}, 'a split by "day"'),
        ({"time_limit": 60}, "--time-limit cannot go with"),
    ],
)
def test_what_fixes_the_test_rows_is_refused(options, cause):
    data = DATA.append_column("day", pa.array(range(len(DATA))))
    with pytest.raises(topwork.InputError, match=cause):
        topwork.plan(data, input="text", folds=5, quiet=True, **options)


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 7)), min_size=40), st.integers(0, 9))
def test_every_class_is_trained_on_in_every_fold_where_groups_mix_them(rows, seed):
    groups, strata = np.array(rows).T
    recipe, parts = topwork.Recipe(folds=3, seed=seed), np.full(len(rows), "")
    for fold in range(3):
        with suppress(topwork.InputError):  # There may be too few groups.
            train = make_split(strata, groups, parts, groups + 1, recipe, fold=fold).train
            assert set(strata[train]) == set(strata)
