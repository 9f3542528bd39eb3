"""Prediction against the peers, in turn: rows a second, one row's delay, and the whole process."""

import argparse
import json
import runpy
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

import topwork
from benchmarks import converted, measure
from topwork.finetune.data.readers import sources

METHODS = "linear,mlp,full,distil"
# The method, its precision, the peer's engine, and the goal as a multiple of the peer.
TEXT = [
    ("full", "auto", "bf16", 1.7),
    ("full", "int8", "onnx-int8", 1.2),
    ("distil", "int8", "onnx-int8", 2.5),
]
BASELINE_GOAL, ONE_ROW_GOAL, IMAGE_GOAL = 20_000, 3, 2
ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoring", description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder of the peer scripts")
    parser.add_argument("data", type=Path, help="a folder with banking77 and trashnet")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--run", type=Path, help=f"a run of {METHODS} on banking77, to reuse")
    contests = {"texts": _texts, "baselines": _baselines, "images": _images, "memory": _memory}
    parser.add_argument("--only", nargs="+", choices=contests, default=list(contests))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        arguments.scratch, banking = Path(name), arguments.data / "banking77"
        arguments.texts = banking / "test.csv"
        if not arguments.run and arguments.only != ["images"]:
            command = ["compare", banking / "train.csv", "--test", arguments.texts]
            arguments.run = arguments.scratch / "run"
            measure.topwork([*command, "--methods", METHODS], arguments.run)
        for contest in arguments.only:
            contests[contest](arguments)


def _texts(arguments: argparse.Namespace) -> None:
    texts = sources.read(arguments.texts).table["text"].to_pylist()
    script = runpy.run_path(arguments.peers / "embed_text.py")
    peers = {"bf16": script["sentence_transformer"]("bfloat16", arguments.device, 64)}
    if arguments.device == "cpu":
        peers["onnx-int8"] = script["onnx_int8"](64)
    for method, precision, engine, goal in TEXT[: 1 if arguments.device == "cuda" else None]:
        folder = arguments.run / "models" / method
        model = topwork.load(folder, device=arguments.device, precision=precision)
        accuracy = topwork.evaluate(model, arguments.texts, quiet=True).scores["accuracy"].value
        ours, theirs = _in_turn(
            partial(topwork.predict, model, texts, quiet=True), partial(peers[engine], texts)
        )
        delay, their_delay = _in_turn(
            *(partial(_one_by_one, each, texts[:100]) for each in (model.predict, peers["bf16"]))
        )
        whole, _ = _whole_process(arguments, folder, arguments.texts, "--precision", precision)
        print(
            f"{method}, {model.hardware.precision}: {len(texts) / ours:,.0f} rows/s against "
            f"{len(texts) / theirs:,.0f} by {engine}, {theirs / ours:.2f} times (the goal is "
            f"{goal}); {accuracy:.2%}; one row in {10 * delay:.2f} ms against "
            f"{10 * their_delay:.2f}, {their_delay / delay:.2f} times (the goal is "
            f"{ONE_ROW_GOAL}); the whole process in {whole:.1f} s",
            flush=True,
        )
    exact = topwork.load(arguments.run / "models/full", device=arguments.device, precision="fp32")
    accuracy = topwork.evaluate(exact, arguments.texts, quiet=True).scores["accuracy"].value
    print(f"full, fp32: {accuracy:.2%}")


def _baselines(arguments: argparse.Namespace) -> None:
    data = _repeated(arguments, 100_000)
    for method in "linear", "mlp":
        out = arguments.scratch / f"{method}.csv"
        done = topwork.predict(arguments.run / "models" / method, data, out=out, quiet=True)
        speed = done.rows / done.seconds
        print(f"{method}, from CSV to CSV: {speed:,.0f} rows/s (the goal is {BASELINE_GOAL:,})")


def _images(arguments: argparse.Namespace) -> None:
    """The peer trains first, so it is given few images to train on."""
    data = converted.folder_of("trashnet", arguments.data, arguments.scratch, 1)
    for path in sorted((data / "train").glob("*/*")):
        if int("".join(filter(str.isdigit, path.stem))) > 12:
            path.unlink()
    script = [arguments.peers / "timm_images.py", data, "--epochs=1", "--device", arguments.device]
    run = arguments.scratch / "images"
    options = ["--method", "probe", "--backbone", "resnet18.a1_in1k", "--image-size", "224"]
    measure.topwork(["fit", data / "train", *options], run)
    model, paths = topwork.load(run, device=arguments.device), sorted((data / "test").glob("*/*"))
    model.predict(paths)  # The peer is warm from its training.
    rounds = [
        (
            len(paths)
            / timeit.timeit(partial(topwork.predict, model, paths, quiet=True), number=1),
            json.loads(measure.run(script)[2].splitlines()[-1])["predict_rows_per_s"],
        )
        for _ in range(3)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    whole, _ = _whole_process(arguments, run, data / "test")
    print(
        f"ResNet-18, {model.hardware.precision}: {ours:,.0f} images/s against {theirs:,.0f}, "
        f"{ours / theirs:.2f} times (the goal is {IMAGE_GOAL}); the whole process in {whole:.1f} s"
    )


def _memory(arguments: argparse.Namespace) -> None:
    for rows in 500_000, 5_000_000:
        data = _repeated(arguments, rows)
        seconds, peak = _whole_process(arguments, arguments.run / "models/mlp", data)
        print(f"mlp on {rows:,} rows: {peak:.2f} GiB and {seconds:.0f} s", flush=True)


def _repeated(arguments: argparse.Namespace, rows: int) -> Path:
    table, path = sources.read(arguments.texts).table, arguments.scratch / "many.csv"
    pyarrow.csv.write_csv(pa.concat_tables([table] * (rows // len(table) + 1))[:rows], path)
    return path


def _whole_process(
    arguments: argparse.Namespace, model: Path, data: Path, *options: str
) -> tuple[float, float]:
    out = ["--out", arguments.scratch / "labelled.csv", "--overwrite", "--device", arguments.device]
    return measure.run(["-m", "topwork", "predict", model, data, *out, *options])[:2]


def _in_turn(*contestants: Callable[[], object]) -> list[float]:
    """Each one's median seconds. Taking turns shares out a machine's slow spells."""
    rounds = [[timeit.timeit(each, number=1) for each in contestants] for _ in range(1 + ROUNDS)]
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


def _one_by_one(predict: Callable[[list[str]], object], texts: list[str]) -> None:
    for text in texts:
        predict([text])


if __name__ == "__main__":
    main()
