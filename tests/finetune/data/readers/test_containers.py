"""Workbooks, archives, shards and saved data sets, and the limits on all that is read."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile
from datetime import date

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import topwork
from tests import samples
from topwork.finetune.data.readers import archives, delimited, sources

TABLE = samples.texts()
ROWS = TABLE.to_pylist()


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def read(path):
    return sources.read(path, ["label"])


WRITERS = {
    "a.csv": lambda path, rows: path.write_bytes(as_csv(rows)),
    "a.CSV.GZ": lambda path, rows: path.write_bytes(gzip.compress(as_csv(rows))),
    "a.csv.bz2": lambda path, rows: path.write_bytes(bz2.compress(as_csv(rows))),
    "a.csv.zst": lambda path, rows: path.write_bytes(pa.compress(as_csv(rows), "zstd", True)),
    "a.json.xz": lambda path, rows: path.write_bytes(lzma.compress(json.dumps(rows).encode())),
    "a.zip": lambda path, rows: zipped(path, {"export/a.csv": as_csv(rows), "README.txt": "Hi"}),
    "a.json": lambda path, rows: path.write_text(json.dumps({"count": 1, "data": rows}, indent=1)),
    "a.jsonl": lambda path, rows: path.write_text("\n".join(map(json.dumps, rows))),
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "a.xlsx": lambda path, rows: workbook(
        path, Data=[[*r] for r in (rows[0], *map(dict.values, rows))]
    ),
}
labels = st.sampled_from(
    ["NA", "null", "007", "7", "7.0", "1e3", "TRUE", 'a, "b"', "é;\t你", "a\nb"]
)


@given(st.lists(labels, min_size=1, max_size=9), st.sampled_from(list(WRITERS)))
def test_any_table_written_and_read_back_keeps_its_labels_and_order(tmp_path_factory, names, file):
    rows = [{"text": f"row {number}", "label": name} for number, name in enumerate(names)]
    WRITERS[file](path := tmp_path_factory.mktemp("table") / file, rows)
    assert read(path).table.to_pylist() == rows


def test_a_workbook_may_have_a_cover_sheet_a_title_and_typed_cells(tmp_path):
    rows = [[], ["Sales"], [], [None, "sold", "label"], [None, date(2024, 2, 1), 7], []]
    rows.append([None, "n/a", 1.25e-11])
    examples = read(workbook(tmp_path / "a.xlsx", Cover=[["Label"], ["What it was"]], Data=rows))
    assert examples.table.column_names == ["sold", "label"]
    assert examples.table["sold"][0].as_py().startswith("2024-02-01")
    first, second = examples.table["label"].to_pylist()
    assert (first, float(second), examples.where([0, 1])) == ("7", 1.25e-11, "rows 5, 7")


def test_two_sheets_of_data_must_be_chosen_between(tmp_path):
    header = ["text", "label"]
    path = workbook(tmp_path / "a.xlsx", May=[header, ["a", "b"]], June=[header, ["c", "d"]])
    with pytest.raises(topwork.InputError, match=r'"May", "June".*a.xlsx#May'):
        read(path)
    assert read(f"{path}#june").table.to_pylist() == [{"text": "c", "label": "d"}]


def test_shards_are_joined_in_natural_order_whatever_their_formats(tmp_path):
    (tmp_path / "part-2.csv").write_text("LABEL,text\n2,b\n")
    pq.write_table(pa.table({"text": ["a"], "label": [1]}), tmp_path / "part-1.parquet")
    (tmp_path / "part-10.jsonl").write_text('{"text": "c", "label": 3.0}')
    (tmp_path / "_SUCCESS").touch()
    examples = read(tmp_path)
    assert examples.table.to_pydict() == {"text": [*"abc"], "label": [*"123"]}
    assert examples.where([1]).endswith("part-2.csv")
    (tmp_path / "other.csv").write_text("text,label,age\nd,4,5\n")
    with pytest.raises(topwork.InputError, match='only one has "age"'):
        read(tmp_path)


def test_shards_named_after_splits_are_those_splits(tmp_path):
    for name, rows in {"train-0": ROWS[:30], "train-1": ROWS[30:70], "test": ROWS[70:]}.items():
        (tmp_path / f"{name}.csv").write_bytes(as_csv(rows))
    assert topwork.plan(tmp_path, quiet=True).rows.test == 20
    (tmp_path / "more.csv").write_bytes(as_csv(ROWS))
    with pytest.raises(topwork.InputError, match=r'but not "more\.csv"'):
        read(tmp_path)


def test_a_data_set_keeps_its_splits_and_class_names_saved_or_from_the_hub(tmp_path, monkeypatch):
    numbered = datasets.Dataset(TABLE).class_encode_column("label")
    splits = {"train": range(70), "test": range(70, 90), "unsupervised": range(5)}
    data = datasets.DatasetDict({name: numbered.select(rows) for name, rows in splits.items()})
    data.save_to_disk(tmp_path / "saved")
    for name, split in data.items():
        split.to_parquet(tmp_path / f"{name}.parquet")
    asked, load = [], datasets.load_dataset

    def from_a_local_hub(*address):
        asked.append(address)
        files = {name: str(tmp_path / f"{name}.parquet") for name in splits}
        return load("parquet", data_files=files, cache_dir=tmp_path / "cache")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", from_a_local_hub)
    for source in tmp_path / "saved", "hf://datasets/someone/topics/small":
        plan = topwork.plan(source, quiet=True)
        assert (plan.task.classes, plan.rows.test) == (list(samples.WORDS), 20)
        assert "unsupervised" in plan.notices[0]
        assert len(read(f"{source}#train")) == 70
    assert asked[0] == ("someone/topics", "small")


def test_a_data_sets_lists_of_class_numbers_get_their_names():
    features = datasets.Features({"labels": datasets.List(datasets.ClassLabel(names=["a", "b"]))})
    data = datasets.Dataset.from_dict({"labels": [[1], [], [0, 1]]}, features)
    assert read(data).table["labels"].to_pylist() == [["b"], [], ["a", "b"]]


@pytest.mark.parametrize("ending", ["zip", "tar"])
def test_an_archive_never_writes_outside_its_folder(tmp_path, monkeypatch, ending):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in "../out.csv", str(tmp_path / "out.csv"):
        if ending == "zip":
            zipped(tmp_path / "a.zip", {"a.csv": as_csv(ROWS), name: as_csv(ROWS)})
        else:
            with tarfile.open(tmp_path / "a.tar", "w") as archive:
                archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        with pytest.raises(topwork.InputError, match="lies outside"):
            read(tmp_path / f"a.{ending}")
        assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("name", ["a.CSV.GZ", "a.zip", "a.json.xz"])
def test_an_archive_that_swells_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "ALWAYS_UNPACKED", 2**20)
    WRITERS[name](tmp_path / name, [{"text": "a" * 2**21, "label": "b"}])
    with pytest.raises(topwork.InputError, match="unpacks to over 1 MiB"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "limit"),
    [({"text": "a" * 10_000_001}, "10,000,000"), ({f"c{n}": 1 for n in range(20_000)}, "20,000")],
    ids=["long", "wide"],
)
def test_a_table_past_a_limit_is_refused(tmp_path, name, row, limit):
    WRITERS[name](tmp_path / name, [row | {"label": "a"}])
    with pytest.raises(topwork.InputError, match=f"over the limit of {limit}"):
        read(tmp_path / name)


def test_an_endless_line_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_LINE_BYTES", 100)
    (tmp_path / "a.csv").write_bytes(b"text,label\n" + b"\x81" * 300)
    with pytest.raises(topwork.InputError, match="has a line of"):
        read(tmp_path / "a.csv")


def test_a_stray_cell_at_the_far_end_of_a_sheet_is_refused_before_room_is_made_for_it(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "label", "stray"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(topwork.InputError, match="column XFD and row 1,048,576"):
        read(tmp_path / "a.xlsx")


def test_shards_that_write_dates_differently_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("day,label\n31/01/2024,a\n")
    (tmp_path / "b.csv").write_text("day,label\n01/31/2024,a\n")
    with pytest.raises(topwork.InputError, match="day-first, month-first"):
        read(tmp_path)


def test_an_archive_can_hold_a_table_of_labels_beside_one_folder_of_images(tmp_path):
    (tmp_path / "all/images").mkdir(parents=True)
    lines = ["file,colour"]
    for number, row in enumerate(samples.pictures().to_pylist()):
        (tmp_path / f"all/images/{number}.png").write_bytes(row["image"])
        lines.append(f"images/{number}.png,{row['label']}")
    (tmp_path / "all/labels.csv").write_text("\n".join(lines))
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all")
    plan = topwork.plan(archive, label="colour", quiet=True)
    assert (plan.data.columns["file"], plan.task.classes) == ("image", [*samples.COLOURS])
    assert sources.stream(archive).whole().is_folder
