import csv
import errno
import gzip
import json
import shutil
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import topwork
from tests import samples
from topwork.finetune.core.events import Progress, collecting_notices, listening
from topwork.finetune.data import images
from topwork.finetune.data.readers import grids, json_rows, parquet, sources
from topwork.finetune.models.pipeline import Pipeline
from topwork.service.batch import job, shards
from topwork.service.cli import main

NEW = samples.texts(40, seed=5).drop_columns("label")
NEW = NEW.append_column("id", pa.array([f"r{row}" for row in range(len(NEW))]))


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    for module in grids, json_rows, parquet, job:
        monkeypatch.setattr(module, "CHUNK_ROWS", 16)
    monkeypatch.setattr(grids, "ROWS_AT_ONCE", 8)
    monkeypatch.setattr(json_rows, "BLOCK", 100)


@pytest.fixture
def model(text_run):
    return text_run.load("linear")


def as_lines(table):
    return "".join(json.dumps(row) + "\n" for row in table.to_pylist())


def in_parts(table, path):
    path.mkdir()
    for number in range(12):
        pyarrow.csv.write_csv(table[10 * number : 10 * number + 10], path / f"part-{number}.csv")


WRITERS = {
    "new.csv": pyarrow.csv.write_csv,
    "new.parquet": pq.write_table,
    "new.jsonl": lambda table, path: path.write_text(as_lines(table)),
    "new.jsonl.gz": lambda table, path: path.write_bytes(gzip.compress(as_lines(table).encode())),
    "new.json": lambda table, path: path.write_text(json.dumps(table.to_pylist(), indent=1)),
    "new.xlsx": lambda table, path: table.to_pandas().to_excel(path, index=False),
    "folder": in_parts,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_each_row_once_and_in_order(model, tmp_path, name):
    WRITERS[name](NEW, tmp_path / name)
    done = topwork.predict(model, tmp_path / name, out=tmp_path / "out.parquet", quiet=True)
    written = pq.read_table(tmp_path / "out.parquet")
    assert done.rows == len(NEW)
    assert written.select(["text", "id"]).to_pylist() == NEW.to_pylist()
    assert written["prediction"].to_pylist() == list(model.predict(NEW))
    assert {path.name for path in tmp_path.iterdir()} == {name, "out.parquet"}


def test_a_pattern_is_the_same_quoted_or_not(text_run, tmp_path):
    in_parts(NEW, tmp_path / "in")
    files = {
        "quoted": [tmp_path / "in/part-1*.csv"],
        "shell": [tmp_path / f"in/part-{n}.csv" for n in (1, 10, 11)],
    }
    for name, data in files.items():
        arguments = [text_run.folder / "models/linear", *data, "--out", tmp_path / f"{name}.csv"]
        assert main(["predict", *map(str, arguments)]) == 0
        ids = [
            row["id"] for row in csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines())
        ]
        assert ids == [f"r{row}" for row in (*range(10, 20), *range(100, 120))]


@pytest.mark.parametrize(
    ("name", "damaged", "reason"),
    [
        ("new.csv", "bank loan,r,one too many", "line 31 has 3 cells"),
        ("new.csv", '"bank loan,r', "record at line 31 cannot be read"),
        ("new.jsonl", '{"text": "bank lo', "line 31 is not a JSON object"),
    ],
)
def test_a_damaged_line_costs_only_its_own_row(model, tmp_path, name, damaged, reason):
    WRITERS[name](NEW, path := tmp_path / name)
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:30], damaged, *lines[30:]]))
    rows = topwork.predict(model, path, quiet=True).to_pylist()
    (faulty,) = (row for row in rows if row["error"])
    assert reason in faulty["error"]
    assert faulty["prediction"] is None
    assert [row["id"] for row in rows if not row["error"]] == NEW["id"].to_pylist()


def test_no_line_of_a_damaged_record_is_taken_for_a_row(model, tmp_path):
    good = ['"bank, loan",a', *["rose,b"] * 9]
    damaged = ['"one\nline, two\nsaid "hi" ok",c', *['"bad" x,d'] * 3]
    (tmp_path / "new.csv").write_text("\n".join(["text,id", *good, *damaged, *good]))
    rows = topwork.predict(model, tmp_path / "new.csv", quiet=True).to_pylist()
    assert [row["text"] for row in rows if not row["error"]] == ["bank, loan", *["rose"] * 9] * 2
    assert len(rows) == 26


def test_files_are_read_as_named_and_may_differ_in_other_columns(model, tmp_path):
    files = {"b.jsonl": '{"text": "rose", "n": 1}', "_a.txt": "text\nbank\n", "c.csv": ""}
    files["d.jsonl"] = (
        '[1]\n{"text": "half \\ud83d"}\n{"text": "map", "n": " 1", "m": {"binary": 1}}'
    )
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    paths = sources.Paths(str(tmp_path / name) for name in files)
    topwork.predict(model, paths, out=tmp_path / "out.jsonl", quiet=True)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == ["rose", "bank", None, None, "map"]
    assert [row["n"] for row in rows] == [1, None, None, None, " 1"]
    assert rows[-1]["m"] == {"binary": 1}


def test_json_values_of_mixed_types_are_written_as_they_were(model, tmp_path):
    extras = [1, "1", True, None, {"a": [1, "b"]}, 2**70, [], 0.5]
    rows = [{"text": "bank", "extra": extras[n // 16 if n < 99 else n % 8]} for n in range(120)]
    rows[-1]["late"] = 7
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    topwork.predict(model, tmp_path / "new.jsonl", out=tmp_path / "out.jsonl", quiet=True)
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert json.dumps([row["extra"] for row in written]) == json.dumps([r["extra"] for r in rows])
    assert [row["late"] for row in written] == [None] * 119 + [7]


def test_where_training_showed_no_order_a_far_part_of_the_file_does(train, tmp_path):
    houses = samples.houses()
    model = train(houses, label="price", methods="linear").load()
    days = ["02/03/2024"] * 9_000 + ["25/03/2024", "26/03/2024"]
    (tmp_path / "new.csv").write_text("area,town,sold\n" + "".join(f"90,Ayr,{d}\n" for d in days))
    (expected,) = model.predict([{"area": 90, "town": "Ayr", "sold": "2024-03-02"}])
    table = topwork.predict(model, tmp_path / "new.csv", quiet=True)
    assert table["prediction"][0].as_py() == pytest.approx(expected)


def stopping_after(rows):
    def stop(event):
        if isinstance(event, Progress) and rows <= event.done < event.total:
            raise KeyboardInterrupt

    return listening(stop)


@pytest.fixture
def stopped(model, tmp_path):
    """A job that was stopped after three shards."""
    pyarrow.csv.write_csv(NEW, tmp_path / "new.csv")
    with pytest.raises(KeyboardInterrupt), stopping_after(48):
        topwork.predict(model, tmp_path / "new.csv", out=tmp_path / "out.csv", quiet=True)
    assert not (tmp_path / "out.csv").exists()
    return tmp_path / "new.csv", tmp_path / "out.csv"


def unbroken(model, data, **options):
    topwork.predict(model, data, out=data.with_name("unbroken.csv"), quiet=True, **options)
    return data.with_name("unbroken.csv").read_bytes()


def test_a_stopped_job_goes_on_and_gives_the_same_file(model, stopped, monkeypatch):
    data, out = stopped
    expected, run, counts = unbroken(model, data), Pipeline.run, []
    monkeypatch.setattr(
        Pipeline, "run", lambda p, e: counts.append(len(e.inputs.sizes)) or run(p, e)
    )
    assert topwork.predict(model, data, out=out, quiet=True).resumed == 48
    assert sum(counts) == len(NEW) - 48
    assert out.read_bytes() == expected


@pytest.mark.parametrize("change", ["input", "model", "options"])
def test_a_change_is_noticed(model, text_run, stopped, change):
    data, out = stopped
    if change == "input":
        data.write_text(data.read_text().replace("bank", "rose"))
    model = text_run.load("knn") if change == "model" else model
    options = {"top_k": 2} if change == "options" else {}
    with collecting_notices() as notices:
        topwork.predict(model, data, out=out, quiet=True, **options)
    assert out.read_bytes() == unbroken(model, data, **options)
    assert any("have changed since" in notice for notice in notices)


def test_an_image_that_changed_under_its_name_is_read_again(image_run, tmp_path):
    folder, model = (
        samples.write_folders(tmp_path / "in", samples.pictures()),
        image_run.load("knn"),
    )
    with pytest.raises(KeyboardInterrupt), stopping_after(16):
        topwork.predict(model, folder, out=tmp_path / "out.csv", quiet=True)
    shutil.copy(next(folder.glob("red/*")), min(folder.glob("blue/*")))
    assert topwork.predict(model, folder, out=tmp_path / "out.csv", quiet=True).resumed == 0


def test_a_zipped_image_that_changed_under_its_name_has_another_checksum(tmp_path):
    def checksums(*files):
        with zipfile.ZipFile(path := tmp_path / "images.zip", "w") as archive:
            for number, file in enumerate(files):
                archive.writestr(f"{number}.png", file)
        return images.checksums(sources.read(path).table["image"])

    before, after = checksums(b"same", b"old"), checksums(b"same", b"new")
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)


def test_a_full_disk_gives_a_plain_message_and_keeps_the_work(model, stopped, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    data, out = stopped
    with monkeypatch.context() as patch:
        patch.setattr(shards.Shards, "write", fail)
        with pytest.raises(OSError, match="no room to write"):
            topwork.predict(model, data, out=out, quiet=True)
    assert not out.exists()
    assert topwork.predict(model, data, out=out, quiet=True).resumed == 48


KILLED = """
import os, signal, sys, topwork
from topwork.service.batch import job, shards
job.CHUNK_ROWS, write = 16, shards.Shards.write
def write_and_die(self, path, answers):
    if path.name.startswith("4-"):
        path.with_suffix(".partial").write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, path, answers)
shards.Shards.write = write_and_die
model = topwork.load(sys.argv[1], device="cpu", precision="fp32")
topwork.predict(model, sys.argv[2], out=sys.argv[3])
"""


def test_a_killed_job_goes_on(model, text_run, tmp_path):
    pyarrow.csv.write_csv(NEW, data := tmp_path / "new.csv")
    command = [
        sys.executable,
        "-c",
        KILLED,
        text_run.folder / "models/linear",
        data,
        tmp_path / "out.csv",
    ]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert topwork.predict(model, data, out=tmp_path / "out.csv", quiet=True).resumed == 64
    assert (tmp_path / "out.csv").read_bytes() == unbroken(model, data)


def test_two_jobs_cannot_write_one_file(model, tmp_path):
    with (
        shards.kept_beside(tmp_path / "out.csv", "another"),
        pytest.raises(topwork.InputError, match="Another job"),
    ):
        topwork.predict(model, NEW, out=tmp_path / "out.csv", quiet=True)


def test_a_shard_of_the_input_is_never_replaced(model, tmp_path):
    in_parts(NEW, tmp_path / "in")
    with pytest.raises(topwork.InputError, match="part of the input"):
        topwork.predict(model, tmp_path / "in", out=tmp_path / "in/part-3.csv", overwrite=True)


def test_memory_does_not_grow_with_the_rows(model, tmp_path, monkeypatch):
    for module in grids, job:
        monkeypatch.setattr(module, "CHUNK_ROWS", 512)
    monkeypatch.setattr("topwork.finetune.data.readers.delimited.CHARACTERS_SAMPLED", 2**12)
    monkeypatch.setattr("topwork.finetune.data.readers.delimited.MAX_LINE_BYTES", 2**12)
    monkeypatch.setattr("topwork.finetune.data.readers.files.BYTES_SAMPLED", 2**12)
    peaks = []
    for copies in 20, 20, 200:
        pyarrow.csv.write_csv(pa.concat_tables([NEW] * copies), tmp_path / "new.csv")
        tracemalloc.start()
        topwork.predict(model, tmp_path / "new.csv", out=tmp_path / "out.csv", overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_the_likeliest_labels_and_the_unsure_rows(model, tmp_path):
    chances = model.predict_proba(NEW)
    least = float(np.median(chances.max(1)))
    table = topwork.predict(model, NEW, top_k=2, min_confidence=least, quiet=True)
    for row, own in zip(table.to_pylist(), chances, strict=True):
        first, second, _ = sorted(zip(own, model.classes, strict=True), reverse=True)
        assert (row["top_1"], row["top_2"]) == (first[1], second[1])
        assert row["top_2_probability"] == pytest.approx(second[0])
        expected = (first[1], None) if row["confidence"] >= least else (None, first[1])
        assert (row["prediction"], row["suggestion"]) == expected
    done = topwork.predict(model, NEW, out=tmp_path / "out.csv", min_confidence=least, quiet=True)
    assert done.unsure == table["prediction"].null_count > 0


@pytest.mark.parametrize(("texts", "is_unlike"), [(NEW["text"], False), (["ja nein"] * 99, True)])
def test_rows_unlike_the_training_rows_get_a_notice(model, texts, is_unlike):
    with collecting_notices() as notices:
        topwork.predict(model, texts, quiet=True)
    assert any("unlike the training rows" in notice for notice in notices) == is_unlike


def test_a_file_with_no_rows_gives_a_header(model, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\n")
    topwork.predict(model, tmp_path / "new.csv", out=tmp_path / "out.csv", quiet=True)
    assert (tmp_path / "out.csv").read_text().strip() == "id,text,prediction,confidence,error"


def test_a_backbones_embeddings_are_those_of_sentence_transformers(text_run):
    from sentence_transformers import SentenceTransformer

    name, texts = text_run.results.backbone, NEW["text"].to_pylist()[:20]
    expected = SentenceTransformer(modules=[*SentenceTransformer(name)][:2]).encode(texts)
    for source in name, text_run.folder / "models/probe":
        table = topwork.embed(source, NEW[:20], device="cpu", precision="fp32", quiet=True)
        np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=1e-4)


def test_images_are_embedded_and_a_broken_one_is_marked(tmp_path):
    folder = samples.write_folders(tmp_path / "in", samples.pictures(2))
    (folder / "red/broken.png").write_bytes(b"no picture")
    table = topwork.embed(samples.random_vision_backbone(tmp_path / "b"), folder, quiet=True)
    widths = {row["path"]: len(row["embedding"] or ()) for row in table.to_pylist()}
    assert widths.pop("red/broken.png") == 0
    assert list(widths.values()) == [128] * 6


def test_a_baseline_has_no_embeddings(model):
    with pytest.raises(topwork.InputError, match="has no backbone"):
        topwork.embed(model, NEW)
