"""Write the fixtures of a new format, once: python -m tests.formats.write tests/formats/NUMBER"""

import json
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import topwork
from tests import samples
from tests.service.server import harness

EVERY_METHOD = "constant,linear,knn,mlp,trees,probe,svm,top,lora,full,distil,scratch"
TINY = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MIXED = ["text", "image", "area", "town", "sold"]
RUNS = {
    "run": {"input": MIXED, "methods": EVERY_METHOD, "refit": True, "validation_share": 0.2},
    "pairs": {"input": ["text", "other"], "methods": "linear,full"},
    "two-classes": {"input": "text", "label": "is_money"},
    "label-sets": {"input": "text", "label": "tags"},
    "quantity": {"input": ["area", "town"], "label": "price"},
    "probability": {"input": "area", "label": "share", "task": "probability"},
    "notation": {"input": ["day", "cost"], "label": "price", "decimal": "comma"},
}


def rows(each, seed):
    texts, houses = samples.texts(each, seed), samples.houses(3 * each, seed)
    labels, areas = texts["label"].to_pylist(), houses["area"].to_numpy()
    return pa.table(
        {
            **dict(zip(texts.column_names, texts.columns, strict=True)),
            **dict(zip(houses.column_names, houses.columns, strict=True)),
            "other": samples.texts(each, seed + 1)["text"],
            "image": samples.pictures(each, seed)["image"],
            "is_money": ["yes" if label == "money" else "no" for label in labels],
            "tags": [f"{n}, big" if a > 120 else n for n, a in zip(labels, areas, strict=True)],
            "share": areas / 200,
            "day": [f"{1 + n % 12:02}/{13 + n % 15}/2024" for n in range(3 * each)],
            "cost": [f"{area:.1f}".replace(".", ",") for area in areas],
        }
    )


def write_models(out):
    """From a scratch folder, so that no absolute path is stored."""
    backbones = {
        "backbone": samples.random_text_backbone(
            "text-backbone", **TINY, intermediate_size=8, max_position_embeddings=32
        ),
        "image_backbone": samples.random_vision_backbone(
            "image-backbone", **TINY, mlp_ratio=1, image_size=16, patch_size=4
        ),
    }
    usual = {"methods": "linear", "epochs": 2, "mlp_widths": 4, "image_size": 16, **backbones}
    usual |= {"device": "cpu", "precision": "fp32", "quiet": True}
    table, expected = rows(20, 0), {}
    pq.write_table(table, out / "training.parquet")
    pq.write_table(rows(2, 7), out / "rows.parquet")
    for name, options in RUNS.items():
        task = {"task": "multilabel"} if name == "label-sets" else {}
        run = topwork.compare(table, out=out / name, **usual | options | task)
        assert not run.results.failed, run.results.failed
        for folder in sorted((out / name / "models").iterdir()):
            model = topwork.load(folder, device="cpu", precision="fp32")
            found = model.predict_table(out / "rows.parquet", probabilities=bool(model.classes))
            assert found["error"].null_count == len(found)
            expected[folder.relative_to(out).as_posix()] = found.drop_columns("error").to_pydict()
        for report in (out / name).glob("report.*"):
            report.unlink()
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in expected.items())
    (out / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_job_store(home):
    data = "houses.csv", harness.as_csv(samples.houses(60))
    with harness.Service(home) as service:
        service.finish(data=data)
        service.ended(service.accept({"label": "cost", "method": "linear"}, data))
        service.http.post(f"/v1/jobs/{service.accept(harness.ENDLESS, data)}/cancel")
    with closing(sqlite3.connect(home / "jobs.sqlite")) as database:
        dump = "\n".join(database.iterdump()).replace(f"'{socket.gethostname()}-", "'worker-")
    (home / "jobs.sql").write_text(dump + "\n")
    for pattern in "jobs.sqlite*", ".lock", "**/report.*", "**/progress.json":
        for file in list(home.glob(pattern)):
            file.unlink()


if __name__ == "__main__":
    (out := Path(sys.argv[1]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_models(out)
        write_job_store(Path("home"))
        shutil.copytree("home", out / "home")
