"""What a release wrote must open in every later one. Never write these folders again.

Each has a run on rows of text, image and table, a model of each kind of target, and a job store.
`1-released` is from commit a0b8836 itself, and has every method.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import topwork
from topwork.service.server.settings import Site
from topwork.service.server.store import Store

FORMATS = sorted(Path(__file__).parent.glob("[0-9]*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


@each_format
def test_its_models_predict_what_they_did(folder):
    expected = json.loads((folder / "expected.json").read_text())
    assert len(expected) >= 8
    for name, columns in expected.items():
        model = topwork.load(folder / name, device="cpu", precision="fp32")
        found = model.predict_table(folder / "rows.parquet", probabilities=bool(model.classes))
        for column, values in columns.items():
            if isinstance(values[0], float):
                np.testing.assert_allclose(found[column], values, rtol=1e-4, atol=1e-4)
            else:
                assert found[column].to_pylist() == values


@each_format
def test_its_run_is_scored_and_reported_again(folder, tmp_path):
    results = json.loads((folder / "run/results.json").read_text())
    report = topwork.report(folder / "run", out=tmp_path / "report.md")
    assert all(method in report.read_text() for method in results["methods"])
    scored = topwork.evaluate(folder / "run", folder / "rows.parquet", quiet=True)
    assert (scored.method, scored.rows) == (results["best"], 6)


@each_format
def test_its_job_store_opens_with_its_jobs(folder, tmp_path):
    home = shutil.copytree(folder / "home", tmp_path / "home")
    with closing(sqlite3.connect(home / "jobs.sqlite")) as database:
        database.executescript((home / "jobs.sql").read_text())
    (store := Store(Site(home))).open()
    cancelled, failed, succeeded = store.jobs(10)
    assert [job.status for job in store.jobs(10)] == ["cancelled", "failed", "succeeded"]
    assert (cancelled.data, "no column" in failed.error) == ("houses.csv", True)
    assert topwork.load(store.result(succeeded.id) / "run").method == "linear"


@each_format
def test_its_report_needs_no_pytorch(folder, tmp_path):
    code = "import sys, topwork; topwork.report(sys.argv[1], out=sys.argv[2]); print(*sys.modules)"
    command = [sys.executable, "-c", code, folder / "run", tmp_path / "report.html"]
    assert "torch" not in subprocess.check_output(command, text=True).split()


def test_a_model_of_format_1_keeps_its_notation_its_rows_and_its_place_in_a_run():
    folder = Path(__file__).parent / "1-released"
    model = topwork.load(folder / "notation")
    written, typed = ["02.11.2024", "1,234"], ["2024-02-11", 1.234]
    assert model.predict([written]) == model.predict([typed])
    assert topwork.load(folder / "run").digest != topwork.load(folder / "run/models/refit").digest
    found = topwork.evaluate(folder / "label-sets", folder / "training.parquet", quiet=True)
    assert (found.trained_on, found.rows) == (48, 12)
    assert not [notice for notice in found.notices if "Never trained on" in notice]
