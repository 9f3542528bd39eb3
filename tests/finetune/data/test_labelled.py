from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import topwork
from tests import samples
from topwork.finetune.data import labelled
from topwork.finetune.data.split import make_split

TABLE = samples.texts()
COUNT = len(TABLE)


def planned(columns, **options):
    return topwork.plan(columns, quiet=True, **options)


def test_only_free_text_is_learnt_from():
    labels = TABLE["label"].to_pylist()
    columns = {
        "id": [f"T-{n}" for n in range(COUNT)],
        "opened": [f"2026-01-{n % 28 + 1:02} 10:{n % 60:02}" for n in range(COUNT)],
        "channel": ["by web form", "by e-mail message"] * (COUNT // 2),
        "closed": [f"Mo., {n % 28 + 1}. März 2026" for n in range(COUNT)],
        "country": ["UK", "FR", "DE"] * (COUNT // 3),
        "queue": [f"sent to the {label} team" for label in labels],
        "Text": TABLE["text"],
        "notes": samples.texts(seed=1)["text"],
        " LABEL": labels,
    }
    plan = planned(columns, ignore="NOTES")
    assert plan.data.columns == {
        "Text": "text",
        "LABEL": "label",
        "notes": "not used: ignored as asked",
        "id": "not used: an identifier",
        "opened": "not used: numbers or dates",
        "queue": "not used: restates the label",
        "channel": "not used: not free text",
        "country": "not used: a category",
        "closed": "not used: numbers or dates",
    }
    assert planned(columns).data.columns["notes"] == "text"
    assert planned(columns, input="id").data.columns["id"] == "text"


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
    data = labelled.prepare(columns, topwork.Recipe(group="customer"))
    sides = [{row % COUNT // 3 for row in rows} for rows in data.split]
    assert all(sides)
    assert sum(map(len, sides)) == COUNT // 3


def test_a_given_split_is_used_as_given_and_its_overlap_reported():
    plan = planned(TABLE, validation=samples.texts(2, seed=1), test=TABLE[:4])
    assert (plan.rows.train, plan.rows.validation, plan.rows.test) == (COUNT, 6, 4)
    assert any("same input as 4 test rows" in notice for notice in plan.notices)
    held = samples.texts(2, seed=1)
    (overlap,) = planned(TABLE, validation=held, test=held).notices
    assert "validation rows have the same input as 6 test rows" in overlap


def test_the_shares_are_kept_in_every_class():
    data = samples.texts(100).sort_by("label")
    split = labelled.prepare(data, topwork.Recipe(validation_share=0.1, test_share=0.3)).split
    for rows, each in zip(split, [60, 10, 30], strict=True):
        assert set(Counter(data["label"].take(rows).to_pylist()).values()) == {each}


def test_a_class_with_one_row_is_trained_on_and_named():
    data = pa.concat_tables([TABLE, pa.table({"text": ["a lone row"], "label": ["rare"]})])
    assert COUNT in labelled.prepare(data, topwork.Recipe()).split.train
    assert any('"rare"' in notice for notice in planned(data).notices)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 40)), min_size=8), st.integers(0, 9))
def test_any_split_is_complete_and_keeps_groups_together_and_trains_every_class(rows, seed):
    strata, groups = np.array(rows).T
    assume(len(set(groups)) >= len(set(strata)) + 2 + len(rows) // 5)
    split = make_split(strata, groups, np.full(len(rows), ""), topwork.Recipe(seed=seed))
    assert all(map(len, split))
    assert sorted(np.concatenate(split)) == list(range(len(rows)))
    assert sum(len(set(groups[part])) for part in split) == len(set(groups))
    assert set(strata[split.train]) == set(strata)
