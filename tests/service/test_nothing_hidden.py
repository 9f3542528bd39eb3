"""Nothing is cut, rounded away or shown without a word."""

import io
import json
import re
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import topwork
from tests import samples
from topwork.finetune.data import images
from topwork.service.server import batching

TEXTS = samples.texts(60)


@pytest.mark.parametrize(("method", "words"), [("probe", 40), ("linear", 30_000)])
def test_truncated_texts_are_counted_in_every_interface(train, tmp_path, method, words):
    model = train(TEXTS, methods=method, max_tokens=32).load()
    rows = {"text": ["rose " * words, "a bank", "loan " * words], "label": ["garden"] * 3}
    assert topwork.predict(model, rows, out=tmp_path / "out.csv", quiet=True).truncated == 2
    found = topwork.evaluate(model, rows, quiet=True)
    assert found.truncated == 2
    assert "Truncated 2 texts of 3" in " ".join(found.notices)
    with pytest.warns(UserWarning, match="Truncated 2 texts of 3"):
        model.predict(rows["text"])
    question = batching.PredictRequest([{"text": text} for text in rows["text"]], False)
    (answers,) = batching.answer(model, [question])
    assert [each.get("truncated") for each in answers] == [True, None, True]


@pytest.mark.parametrize("kind", [str, lambda label: [label]], ids=["classes", "label sets"])
def test_a_name_that_one_row_has_stays_out_of_what_is_passed_on(train, tmp_path, kind):
    def with_secret(table, secret):
        labels = [secret, *table["label"].to_pylist()[1:]]
        table = table.set_column(1, "label", [list(map(kind, labels))])
        return table.append_column("shop", [[secret] + ["north"] * (len(table) - 1)])

    test = with_secret(samples.texts(20, seed=1), "call Quentin back")
    data = with_secret(TEXTS, 'my "pin" is Zebedee')
    run = train(data, test=test, input="text", methods="linear", slice="shop")
    assert "Quentin" in (run.folder / "report.md").read_text()
    files = [topwork.report(run, out=tmp_path / f"a.{e}", no_examples=True) for e in ("md", "html")]
    for file in *files, run.folder / "models/linear/README.md":
        assert not re.search("Zebedee|Quentin", text := file.read_text())
        assert "garden" in text


def test_quantities_show_the_digits_that_their_errors_need(train):
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    run = train({"x": x, "label": 37.8 + x / 100 + rng.normal(0, 0.002, 500)}, methods="linear")
    report = (run.folder / "report.md").read_text()
    pairs = re.findall(r"Labelled: ([\d.]+); Predicted: ([\d.]+)", report)
    ranges = re.findall(r"([\d.]+) to ([\d.]+)", report)
    assert pairs
    assert ranges
    assert all(first != second for first, second in pairs + ranges)


def test_a_mistyped_tag_does_not_stop_a_photo_from_being_turned():
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    picture = Image.new("L", (32, 32))
    picture.paste(255, (0, 0, 32, 16))
    picture.save(file := io.BytesIO(), "JPEG", exif=exif)
    pixels = images.decode(file.getvalue(), 32)
    assert pixels[:, :12].max() < 30 < 220 < pixels[:, 20:].min()


@pytest.mark.parametrize("source", ["new.jsonl", "new.json", "new.parquet", "memory"])
def test_a_huge_cell_spoils_only_its_row(train, tmp_path, source):
    rows = [{"text": text} for text in ("a rose", "word " * 2_100_000, "a bank")]
    writers = {
        "new.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, rows))),
        "new.json": lambda path: path.write_text(json.dumps(rows)),
        "new.parquet": lambda path: pq.write_table(pa.Table.from_pylist(rows), path),
    }
    if source in writers:
        writers[source](tmp_path / source)
    data = tmp_path / source if source in writers else rows
    found = topwork.predict(train(TEXTS, methods="linear"), data, quiet=True)
    assert found["prediction"].to_pylist() == ["garden", None, "money"]
    assert "over the limit" in found["error"][1].as_py()


def test_nested_views_are_read_as_plain_strings(train):
    labels = pa.array([[each] for each in TEXTS["label"].to_pylist()], pa.list_(pa.string_view()))
    run = train(TEXTS.set_column(1, "label", labels), methods="linear")
    assert run.results.task.classes == list(samples.WORDS)
