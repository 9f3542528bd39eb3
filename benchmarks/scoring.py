"""Prediction against the peers, in turn: rows a second, one row's delay, and the whole process."""

import argparse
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
from benchmarks.contests import IMAGES
from benchmarks.peers import encoders
from topwork.finetune.data.readers import sources

METHODS = "linear,mlp,full,distil"
TEXT_MODELS = [("full", "auto"), ("full", "int8"), ("distil", "int8")]
ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
    device = arguments.device
    peers = {"auto": encoders.sentence_transformers(measure.peer_precision(device), device)}
    if device == "cpu":
        peers["int8"] = encoders.onnx_runtime()
    for method, precision in TEXT_MODELS if device == "cpu" else TEXT_MODELS[:1]:
        folder = arguments.run / "models" / method
        model = topwork.load(folder, device=device, precision=precision)
        accuracy = topwork.evaluate(model, arguments.texts, quiet=True).scores["accuracy"].value
        ours, theirs = _in_turn(
            partial(topwork.predict, model, texts, quiet=True), partial(peers[precision], texts)
        )
        delay, their_delay = _in_turn(
            *(partial(_one_by_one, each, texts[:100]) for each in (model.predict, peers["auto"]))
        )
        whole, _ = _whole_process(arguments, folder, arguments.texts, "--precision", precision)
        print(
            f"{method}, {model.hardware.precision}: {len(texts) / ours:,.0f} rows/s against "
            f"{len(texts) / theirs:,.0f}, {theirs / ours:.2f} times; {accuracy:.2%}; one row in "
            f"{10 * delay:.2f} ms against {10 * their_delay:.2f} by sentence-transformers; "
            f"the whole process in {whole:.1f} s",
            flush=True,
        )
    exact = topwork.load(arguments.run / "models/full", device=device, precision="fp32")
    accuracy = topwork.evaluate(exact, arguments.texts, quiet=True).scores["accuracy"].value
    print(f"full, fp32: {accuracy:.2%}")


def _baselines(arguments: argparse.Namespace) -> None:
    data = _repeated(arguments, 100_000)
    for method in "linear", "mlp":
        out = arguments.scratch / f"{method}.csv"
        done = topwork.predict(arguments.run / "models" / method, data, out=out, quiet=True)
        print(f"{method}, from CSV to CSV: {done.rows / done.seconds:,.0f} rows/s")


def _images(arguments: argparse.Namespace) -> None:
    """The peer trains first, so it is given few images to train on."""
    data = converted.folder_of("trashnet", arguments.data, arguments.scratch, 1)
    for path in sorted((data / "train").glob("*/*")):
        if int("".join(filter(str.isdigit, path.stem))) > 12:
            path.unlink()
    run = arguments.scratch / "images"
    options = ["--method", "probe", "--backbone", "resnet18.a1_in1k", "--image-size", "224"]
    measure.topwork(["fit", data / "train", *options], run)
    model, paths = topwork.load(run, device=arguments.device), sorted((data / "test").glob("*/*"))
    model.predict(paths)  # The peer is warm from its training.
    rounds = [
        (
            len(paths)
            / timeit.timeit(partial(topwork.predict, model, paths, quiet=True), number=1),
            measure.run_peer(IMAGES, arguments.device, data, "--epochs=1")[2]["scoring_speed"],
        )
        for _ in range(3)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    whole, _ = _whole_process(arguments, run, data / "test")
    print(
        f"ResNet-18, {model.hardware.precision}: {ours:,.0f} images/s against {theirs:,.0f}, "
        f"{ours / theirs:.2f} times; the whole process in {whole:.1f} s"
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
