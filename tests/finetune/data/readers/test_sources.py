import csv
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import topwork
from tests import samples
from topwork.finetune.data.readers import sources

ROWS = [{"text": "Crème brûlée, très bon", "label": "NA"}, {"text": "two; words", "label": "007"}]
FIRST, SECOND = '"Crème brûlée, très bon",NA', "two; words,007"


def read(tmp_path, content, name="data.csv", encoding="utf-8", expected=("label",)):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return sources.read(tmp_path / name, expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        f"text,label\n{FIRST}\n{SECOND}\n",
        f"text,label\r{FIRST}\r{SECOND}",
        'text;label\r\nCrème brûlée, très bon;NA\r\n"two; words";007\r\n',
        "text\tlabel\nCrème brûlée, très bon\tNA\ntwo; words\t007\n",
        "text|label\nCrème brûlée, très bon|NA\ntwo; words|007\n",
        f"Export, March\n\n,\ntext,label\n{FIRST}\n,\n\n{SECOND}\n,\n",
        f"Label\nsep=,\n text , label\n{FIRST}\n{SECOND}\n",
        'text, label\n"Crème brûlée, très bon", "NA"\ntwo; words, 007\n',
        f"text,label,,,\n{FIRST},,,\n{SECOND},,,\n",
        f"Label,\ntext,label\n{FIRST}\n{SECOND}\n",
        f"Exported,2026-03-01\ntext,label\n{FIRST}\n{SECOND}\n",
        f"text,label,\n{FIRST},\n{SECOND},\n",
        f"text,label\n{FIRST}\ntext,label\n{SECOND}\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content, encoding):
    assert read(tmp_path, content, encoding=encoding).table.to_pylist() == ROWS


cells = st.text(st.sampled_from("ab ,;|\t\"'\n\ré你😀"), max_size=12)


@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t"),
)
def test_any_table_written_by_the_rules_is_read_back_exactly(tmp_path_factory, rows, separator):
    rows = [(text + "x", label) for text, label in rows]
    path = tmp_path_factory.mktemp("table") / "data.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
    assert [tuple(row.values()) for row in sources.read(path, ["label"]).table.to_pylist()] == rows


@pytest.mark.parametrize("last", ["b", 'b"'])
def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path, last):
    table = read(tmp_path, f'text\tlabel\n"a\tx\n{last}\ty\n', "data.tsv").table
    assert table["text"].to_pylist() == ['"a', last]


def test_commas_in_a_single_column_are_text_and_an_empty_cell_is_a_row(tmp_path):
    examples = read(tmp_path, 'text\nhello, you\n\n""\nbye, now\n"a, b"\n', expected=["text"])
    assert examples.table["text"].to_pylist() == ["hello, you", "", "bye, now", "a, b"]


def test_a_value_spelt_like_the_wanted_heading_is_not_taken_for_the_header(tmp_path):
    table = read(tmp_path, "text,kind\na,ham\nb,spam\nc,ham\nd,spam\n", expected=["spam"]).table
    assert (table.column_names, len(table)) == (["text", "kind"], 4)


def test_an_index_column_with_no_heading_is_kept(tmp_path):
    table = read(tmp_path, ",text\n0,hello\n1,bye\n", expected=["text"]).table
    assert table.to_pydict() == {"column 1": ["0", "1"], "text": ["hello", "bye"]}


def test_windows_1252_may_differ_from_ascii_only_by_a_space(tmp_path):
    table = read(tmp_path, "text,label\na\xa0b,c\n", encoding="cp1252").table
    assert table["text"].to_pylist() == ["a\xa0b"]


@pytest.mark.parametrize(
    "third_line",
    [
        "моя карта не пришла,b".encode("cp1251"),
        "我的银行卡还没有到,b".encode("gbk"),
        b"a byte \xe9 astray,b\n" + "crème,c".encode(),
        b"a byte \xe9 astray,b\n" + "it\u2019s late,c".encode(),
    ],
)
def test_text_that_windows_1252_would_garble_is_refused_with_its_line(tmp_path, third_line):
    (tmp_path / "data.csv").write_bytes(b"text,label\nplain,a\n" + third_line)
    with pytest.raises(topwork.InputError, match="line 3 is damaged or in another encoding"):
        sources.read(tmp_path / "data.csv")


@pytest.mark.parametrize("text", ["„Spaß“ süüüüß", "«\xa0Été\xa0» NÃO ÂGE", "“IRMÃ” é não só lá"])
def test_western_text_is_not_taken_for_garbled(tmp_path, text):
    table = read(tmp_path, f"text,label\n{text},a\n", encoding="cp1252").table
    assert table["text"].to_pylist() == [text]


def test_a_cell_cannot_choose_the_files_encoding(tmp_path):
    assert read(tmp_path, "text,label\ncharset=cp1252,café\n").table["label"][0].as_py() == "café"


def test_rows_are_named_by_file_line(tmp_path):
    assert read(tmp_path, 'Title\ntext,label\n"a\nb",x\n\nc,y\n').where([0, 1]) == "lines 3, 6"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",x\nc,y\nd,e,z\nf,y\ng,y\n', "line 5 has 3 cells"),
        ("a.csv", 'text,label\n"a, b",x\nc,y\n"d,y\ne,x\n', "line 4"),
        ("a.csv", "text,label,text\na,b,c\n", 'several columns called "text"'),
        ("a.csv", 'text,label\n"a","x"\n"b","y"\n"5" screen","x"\n', "line 4"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3"),
        ("a.parquet", "not parquet", "cannot be read"),
        ("a.zip", "not a zip", "not a zip"),
        ("a.json", '[{"text": "a"},\n{"text": ]', "line 2"),
        ("a.json", "[1, 2]", "not an array of rows"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 1}]}', "several arrays"),
        ("a.xlsx", "not a workbook", "as a workbook"),
        ("a.csv.gz", "not compressed", "cannot be read"),
        ("a.docx", "", ".csv, .tsv"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, name, content, message):
    with pytest.raises(topwork.InputError, match=message):
        read(tmp_path, content, name)


def written(table, path):
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, table.to_pylist())))
    else:
        table.to_pandas().to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    return path


def test_every_source_of_the_same_rows_gives_the_same_data(tmp_path):
    table = samples.texts(labels=["1", "2", "10"])
    frame = table.to_pandas()
    dataset = datasets.Dataset(table)
    forms = [
        *(written(table, tmp_path / f"a.{end}") for end in ("csv", "tsv", "jsonl", "parquet")),
        table.cast(pa.schema(dict.fromkeys(table.column_names, pa.string_view()))),
        table.to_pylist(),
        table.to_pydict(),
        frame.set_index(frame.index * 7),
        frame.astype({"label": float}),
        frame.astype({"label": "category"}),
        frame.assign(label=pd.Series([int(v) if i % 2 else v for i, v in enumerate(frame.label)])),
        dataset,
        dataset.class_encode_column("label"),
        datasets.Dataset(table[::-1]).select(range(len(table))[::-1]),
    ]
    expected = topwork.plan(table, quiet=True)
    assert expected.task.classes == ["1", "2", "10"]
    for form in forms:
        assert topwork.plan(form, quiet=True).data.fingerprint == expected.data.fingerprint, form


def test_images_may_be_bytes_or_a_data_sets_image_column(tmp_path):
    table = samples.pictures()
    dataset = datasets.Dataset(table).cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "a.parquet")
    forms = [table, table.to_pandas(), dataset, tmp_path / "a.parquet"]
    assert len({topwork.plan(form, quiet=True).data.fingerprint for form in forms}) == 1


def test_a_data_sets_own_splits_are_used():
    splits = {"train": samples.texts(20), "test": samples.texts(5, seed=1)}
    data = datasets.DatasetDict({name: datasets.Dataset(rows) for name, rows in splits.items()})
    rows = topwork.plan(data, quiet=True).rows
    assert (rows.train + rows.validation, rows.test) == (60, 15)


def test_text_stored_as_bytes_is_still_text():
    table = samples.texts()
    table = table.set_column(0, "text", table["text"].cast(pa.binary()))
    assert topwork.plan(table, quiet=True).data.columns["text"] == "text"


def test_only_a_real_total_at_the_foot_is_skipped(tmp_path):
    for last, rows in ("Total,5.5", 2), ("Total,4", 3), ("c,5.5", 3):
        assert len(read(tmp_path, f"text,label\na,2\nb,3.5\n{last}\n")) == rows


def test_json_may_hold_columns(tmp_path):
    for content in pd.DataFrame(ROWS).to_json(), json.dumps(pd.DataFrame(ROWS).to_dict("list")):
        assert read(tmp_path, content, "a.json").table.to_pylist() == ROWS
