"""Each job through the command line, Python and HTTP, on few rows and on many.

The rows are generated, and the backbones are tiny, so that what is timed is Topwork's own work.
"""

import argparse
import base64
import io
import json
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from PIL import Image

import topwork
from benchmarks import generated, measure
from benchmarks.serving import serving

Timings = Iterator[tuple[str, str, float]]
ROWS_A_REQUEST = 1_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--rows", nargs="+", type=int, default=[200, 100_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for backbone in "tiny-text", "tiny-images":
            generated.write_backbone(backbone, scratch / backbone)
        with serving(*(f"--allow={each}" for each in scratch.glob("tiny-*"))) as client:
            for kind in arguments.only:
                for count in arguments.rows:
                    (folder := scratch / f"{kind}-{count}").mkdir()
                    data, rows = WRITERS[kind](folder, count)
                    options = {"methods": "linear,trees"}
                    if kind != "tables":
                        options = {"methods": "linear,probe", "backbone": f"{scratch}/tiny-{kind}"}
                    for job, interface, seconds in _timings(data, rows, options, client):
                        print(kind, count, job, interface, f"{seconds:.2f}", sep="\t", flush=True)


def _timings(data: Path, rows: list[dict], options: dict, client: httpx.Client) -> Timings:
    run, method = data.with_name("run"), options["methods"].partition(",")[2]
    model = run / "models" / method
    out, exported = data.with_name("out.csv"), data.with_name("onnx")
    replacing = {"overwrite": True}
    calls = {
        "compare": ([data], options | {"out": run} | replacing),
        "predict": ([model, data], {"out": out} | replacing),
        "evaluate": ([model, data], {}),
        "report": ([run], {}),
    }
    if "backbone" in options:
        calls["embed"] = [model, data], {"out": out.with_suffix(".parquet")} | replacing
    if "backbone" in options and len(rows) < ROWS_A_REQUEST:
        calls["export"] = [model], {"format": "onnx", "out": exported} | replacing
    for job, (arguments, keywords) in calls.items():
        flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in keywords.items()]
        yield job, "command", measure.run(["-m", "topwork", job, *arguments, *flags])[0]
        quiet = {} if job in ("report", "export") else {"quiet": True}
        call = partial(getattr(topwork, job), *arguments, **keywords, **quiet)
        if len(rows) < ROWS_A_REQUEST:
            call()  # Imports are the command's to show.
        yield job, "Python", _seconds(call)

    started = time.perf_counter()
    name = _finished(client, data, kind="compare", options=json.dumps(options))
    yield "compare", "HTTP", time.perf_counter() - started
    fields = {"kind": "predict", "model": name, "options": json.dumps({"method": method})}
    started = time.perf_counter()
    client.get(f"/v1/jobs/{_finished(client, data, **fields)}/predictions").raise_for_status()
    yield "predict", "HTTP", time.perf_counter() - started

    def ask(some: list[dict]) -> None:
        for start in range(0, len(some), ROWS_A_REQUEST):
            body = {"rows": some[start : start + ROWS_A_REQUEST], "method": method}
            client.post(f"/v1/models/{name}/predict", json=body).raise_for_status()

    ask(rows[:1])
    yield "online", "HTTP", _seconds(partial(ask, rows))
    parts = ("", "/log", "/report", "/results", "/predictions", "/model")
    paths = ["/", "/metrics", "/v1/jobs", f"/jobs/{name}", *(f"/v1/jobs/{name}{p}" for p in parts)]
    slowest = max(_seconds(lambda p=p: client.get(p).raise_for_status()) for p in paths)
    yield "slowest GET", "HTTP", slowest


def _finished(client: httpx.Client, data: Path, **fields: str) -> str:
    with data.open("rb") as file:
        job = client.post("/v1/jobs", data=fields, files={"data": file}).raise_for_status().json()
    while job["status"] in ("queued", "running"):
        time.sleep(0.2)
        job = client.get(f"/v1/jobs/{job['id']}").json()
    assert job["status"] == "succeeded", job
    return job["id"]


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _texts(folder: Path, count: int) -> tuple[Path, list[dict]]:
    data = generated.write_texts(folder / "texts", count) / "train.csv"
    return data, pd.read_csv(data)[["text"]].to_dict("records")


def _images(folder: Path, count: int) -> tuple[Path, list[dict]]:
    rng, rows = np.random.default_rng(0), []
    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        for number in range(count):
            pixels = rng.integers(0, 200, (16, 16, 3), np.uint8)
            pixels[..., number % 3] += 6
            Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
            archive.writestr(f"class {number % 3}/{number}.png", file.getvalue())
            rows.append({"image": base64.b64encode(file.getvalue()).decode()})
    return folder / "images.zip", rows


def _tables(folder: Path, count: int) -> tuple[Path, list[dict]]:
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"x{n}": rng.normal(size=count).round(3) for n in range(8)})
    table["shop"] = [f"shop {n}" for n in rng.integers(20, size=count)]
    table["day"] = (np.datetime64("2025-01-01") + rng.integers(700, size=count)).astype(str)
    label = table.x0 * table.x1 + table.x2 + rng.normal(size=count)
    table.assign(label=label.round(3)).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv", table.to_dict("records")


WRITERS = {"text": _texts, "images": _images, "tables": _tables}

if __name__ == "__main__":
    main()
