from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import assume, given, reject
from hypothesis import strategies as st

import topwork
from tests import samples
from topwork.finetune.data.splits.holdout import make_split
from topwork.finetune.features.preparation import prepare

TABLE = samples.texts()
COUNT = len(TABLE)


def planned(columns, **options):
    return topwork.plan(columns, quiet=True, **options)


def test_each_column_is_read_as_what_it_holds():
    labels, rng = TABLE["label"].to_pylist(), np.random.default_rng(0)
    columns = {
        "ticket": [f"T-{n}" for n in range(COUNT)],
        "row": range(1_000, 1_000 + COUNT),
        "customerId": rng.integers(10_000, size=COUNT),
        "email": [f"{'x' * n}@example.com" for n in range(COUNT)],
        "opened": [f"2026-01-{n % 28 + 1:02} 10:{n % 60:02}" for n in range(COUNT)],
        "closed": [f"Mo., {n % 28 + 1}. März 2026" for n in range(COUNT)],
        "channel": ["by web form", "by e-mail message"] * (COUNT // 2),
        "postcode": ["01067", "80331", "20095"] * (COUNT // 3),
        "store_id": [1, 2] * (COUNT // 2),
        "paid": [f"{n:,.2f} €" if n > 300 else "n/a" for n in rng.uniform(0, 3_000, COUNT)],
        "queue": [f"sent to the {label} team" for label in labels],
        "Text": TABLE["text"],
        "notes": samples.texts(seed=1)["text"],
        " LABEL": labels,
    }
    plan = planned(columns, ignore="NOTES")
    assert plan.data.columns == {
        **dict.fromkeys(["ticket", "row", "customerId", "email"], "not used: an identifier"),
        **dict.fromkeys(["channel", "postcode", "store_id"], "category"),
        "opened": "date",
        "closed": "not used: dates or times in a form that cannot be read",
        "paid": "number",
        "queue": "not used: a restatement of the label",
        "Text": "text",
        "notes": "not used: ignored as asked",
        "LABEL": "label",
    }
    left_out, dated = plan.notices
    assert all(name in left_out for name in ("ticket", "row", "queue"))
    assert "--time" in dated
    named = planned(columns, input=["row", "queue", "paid"], kind="paid=category").data.columns
    assert [named[name] for name in ("row", "queue", "paid")] == ["number", "text", "category"]


def test_a_quantity_in_other_units_is_left_out_and_a_near_copy_pointed_out():
    houses, noise = samples.houses(), np.random.default_rng(0).normal(0, 9, 400)
    price = houses["price"].to_numpy()
    plan = planned(houses.append_column("log", [np.log(price).round(2)]), label="price")
    assert "restatement" in plan.data.columns["log"]
    assert not any("suspiciously" in notice for notice in plan.notices)
    plan = planned(houses.append_column("tax", [price + noise]), label="price")
    assert plan.data.columns["tax"] == "number"
    assert plan.notices[-1].startswith('"tax" alone predicts the label suspiciously well')


def test_equal_rows_of_a_table_are_copies_only_if_chance_does_not_explain_them():
    houses = samples.houses(100)
    split = prepare(pa.concat_tables([houses] * 2), topwork.Recipe(label="price")).split
    assert sum(len(set(rows % 100)) for rows in split) == 100
    few = {"colour": [*"ab"] * 45, "size": [*"sml"] * 30, "label": TABLE["label"]}
    assert planned(few).rows.test == 18


def test_time_holds_out_the_newest_rows():
    data = prepare(samples.houses(), topwork.Recipe(label="price", time="sold"))
    train, validation, test = (samples.houses()["sold"].to_numpy()[rows] for rows in data.split)
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert [len(validation), len(test)] == pytest.approx([80, 80], abs=2)
    assert planned(samples.houses(), label="price", time="sold").notices == []
    with pytest.raises(topwork.InputError, match="neither a date nor a number"):
        planned(samples.houses(), label="price", time="town")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 60)), min_size=10))
def test_any_split_by_time_is_complete_keeps_groups_and_never_trains_on_the_future(rows):
    times, groups = np.array(rows).T
    try:
        parts = np.full(len(rows), "")
        split = make_split(0 * times, groups, parts, groups, topwork.Recipe(), 1.0 * times)
    except topwork.InputError:
        reject()
    assert all(map(len, split))
    assert sorted(np.concatenate(split)) == list(range(len(rows)))
    assert sum(len(set(groups[part])) for part in split) == len(set(groups))
    assert times[split.train].max() < times[split.validation].max() < times[split.test].max()


@pytest.mark.parametrize("weight", [-1, None, "heavy"])
def test_a_weight_must_be_a_number_of_zero_or_more(weight):
    with pytest.raises(topwork.InputError, match=r"row 2\). A weight"):
        planned(TABLE.to_pydict() | {"w": [1, weight] + [1] * (COUNT - 2)}, weight="w")


@pytest.mark.parametrize("text", ["word{}x".format, "这是第{}条很长的客户留言".format])
def test_texts_without_spaces_are_still_texts(text):
    names = [text("".join(chr(97 + int(digit)) for digit in str(n))) for n in range(COUNT)]
    columns = {"id": range(COUNT), "name": names, "label": TABLE["label"]}
    assert planned(columns).data.columns["name"] == "text"


def test_rows_without_a_label_or_a_text_are_left_out_and_named(tmp_path):
    rows = [f"{row['text']},{row['label']}" for row in TABLE.to_pylist()]
    rows[0], rows[5], rows[9] = "a text,", "another, ", " ,money"
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    plan = planned(tmp_path / "a.csv")
    assert plan.rows.left_out == 3
    assert "no label (lines 2, 7)" in plan.notices[0]
    assert "no text (line 11)" in plan.notices[1]


def test_labels_keep_their_spelling_apart_from_outer_spaces_and_unicode_form():
    spellings = ["caf\u00e9", " cafe\u0301 ", "Caf\u00e9", "007", "7", "None"]
    plan = planned({"text": TABLE["text"], "label": spellings * (COUNT // 6)})
    assert plan.task.classes == ["007", "7", "Café", "None", "café"]
    assert '"Café" and "café"' in plan.notices[0]


def test_copies_and_groups_stay_on_one_side():
    texts = TABLE["text"].to_pylist()
    columns = {
        "text": texts + [f" {text.upper()}" for text in texts],
        "label": TABLE["label"].to_pylist() * 2,
        "customer": [n // 3 for n in range(COUNT)] + [None] * COUNT,
    }
    data = prepare(columns, topwork.Recipe(group="customer"))
    sides = [{row % COUNT // 3 for row in rows} for rows in data.split]
    assert all(sides)
    assert sum(map(len, sides)) == COUNT // 3


def test_a_given_split_is_used_as_given_and_its_overlap_reported():
    plan = planned(TABLE, validation=samples.texts(2, seed=1), test=TABLE[:4])
    assert (plan.rows.train, plan.rows.validation, plan.rows.test) == (COUNT, 6, 4)
    assert any("Every test row repeats" in notice for notice in plan.notices)
    held = samples.texts(2, seed=1)
    (overlap,) = planned(TABLE, validation=held, test=held).notices
    assert "Every test row repeats" in overlap


def test_the_shares_are_kept_in_every_class():
    data = samples.texts(100).sort_by("label")
    split = prepare(data, topwork.Recipe(validation_share=0.1, test_share=0.3)).split
    for rows, each in zip(split, [60, 10, 30], strict=True):
        assert set(Counter(data["label"].take(rows).to_pylist()).values()) == {each}


def test_a_class_with_one_row_is_trained_on_and_named():
    data = pa.concat_tables([TABLE, pa.table({"text": ["a lone row"], "label": ["rare"]})])
    assert COUNT in prepare(data, topwork.Recipe()).split.train
    assert any('"rare"' in notice for notice in planned(data).notices)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 40)), min_size=8), st.integers(0, 9))
def test_any_split_is_complete_and_keeps_groups_together_and_trains_every_class(rows, seed):
    strata, groups = np.array(rows).T
    assume(len(set(groups)) >= len(set(strata)) + 2 + len(rows) // 5)
    split = make_split(
        strata, groups, np.full(len(rows), ""), groups % 9, topwork.Recipe(seed=seed)
    )
    assert all(map(len, split))
    assert sorted(np.concatenate(split)) == list(range(len(rows)))
    assert sum(len(set(groups[part])) for part in split) == len(set(groups))
    assert set(strata[split.train]) == set(strata)


def test_measurements_are_not_taken_for_identifiers_nor_sparse_columns_for_empty():
    rng, count = np.random.default_rng(0), 6_000
    frame = pd.DataFrame({"body_mass_index": rng.normal(25, 3, count), "label": [*"ab"] * 3_000})
    frame["population"] = rng.integers(1, 900, count).cumsum()
    frame["amount"] = ["05", *map(str, rng.integers(500, size=count - 1))]
    frame["promo"] = [7.5 * (row % 3) if 260 < row < 400 else None for row in range(count)]
    frame["band"] = pd.cut(rng.random(count), 3)
    frame["order"] = rng.permutation(count)
    kinds = ["number"] * 4 + ["category", "label", "not used: an identifier"]
    assert list(planned(frame).data.columns.values()) == kinds


def test_a_stock_text_is_held_out_like_any_other():
    texts = ["No comment"] * 60 + TABLE["text"].to_pylist()
    columns = {"text": texts, "paid": np.arange(150) / 7, "label": [*"ab"] * 75}
    assert all((rows < 60).any() for rows in prepare(columns, topwork.Recipe()).split)
