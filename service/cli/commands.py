"""The commands' arguments and help. Each imports its work late, so that --help is instant."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

import topwork
from topwork.finetune.core.errors import InputError, counted
from topwork.finetune.core.recipe import Device, Recipe, ScoringPrecision
from topwork.service.cli import backbones, jobs, serving
from topwork.service.registry import METHODS, with_only

app = App(
    name="topwork",
    help="See what transfer learning is worth on your texts, images or rows, and get the models.",
    default_parameter=Parameter(negative=(), show_default=False),
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)
app.command(serving.serve, sort_key=7)
app.command(serving.worker, sort_key=8)
app.command(jobs.app)
app.command(backbones.app)


@Parameter(name="*", group="Files")
@dataclass(frozen=True)
class Files:
    out: Path | None = None
    """The run folder. Default: under runs/, named after the data."""
    test: str | None = None
    """Rows to score on. Default: held out from the data."""
    validation: str | None = None
    """Rows to choose by. Default: held out from the data."""
    unlabelled: str | None = None
    """More rows for distil to learn from, which need no labels."""
    against: Path | None = None
    """An older model or run. Says whether the best new model should replace it."""
    config: Path | None = None
    """A TOML file of options. Flags win over it."""
    overwrite: bool = False
    """Replace a finished run, or a stopped one of other data or options."""
    dry_run: bool = False
    """Show the columns' roles and the split, and stop."""


Options = Annotated[Recipe | None, Parameter(name="*", group="Options")]
MethodName = Annotated[str, Parameter(help=f"One of {', '.join(METHODS)}.")]


@app.command(sort_key=0)
def compare(data: str, /, *, files: Files | None = None, recipe: Options = None) -> None:
    """Train baselines and each depth of transfer, and say what each was worth.

    Args:
        data: A table (CSV, Excel, JSON, Parquet), a folder or archive, or hf://OWNER/NAME.
    """
    _train(data, files or Files(), _given(recipe))


@app.command(sort_key=1)
def fit(
    data: str, /, *, method: MethodName, files: Files | None = None, recipe: Options = None
) -> None:
    """Train one method.

    Args:
        data: A table (CSV, Excel, JSON, Parquet), a folder or archive, or hf://OWNER/NAME.
    """
    _train(data, files or Files(), with_only(method, _given(recipe)))


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Batch:
    out: Path
    """A .csv, .tsv, .jsonl or .parquet file."""
    keep: tuple[str, ...] = ()
    """An input column to copy to the output; repeatable. Default: all."""
    encoding: str | None = None
    """The text encoding of the files, such as cp1251. Default: detected."""
    overwrite: bool = False
    """Replace the output file if it exists."""
    device: Device = "auto"
    """Where to compute. auto takes a GPU when there is one."""
    devices: int = 1
    """Share the work among this many GPUs, or processes on the CPU."""
    precision: ScoringPrecision = "auto"
    """auto takes bf16 or fp16 where that is faster. int8 is checked against fp32."""


@app.command(sort_key=2)
def predict(
    model: Path,
    /,
    *data: str,
    batch: Batch,
    probabilities: bool = False,
    top_k: int | None = None,
    min_confidence: float | None = None,
) -> None:
    """Label new rows. If it is stopped, the same command goes on from where it was.

    Args:
        model: A model folder, or a run folder for the model that it stands for.
        data: A table, a folder or archive of tables or images, or a pattern such as "logs/*.csv".
        probabilities: Add a p_<label> column for each class.
        top_k: Add this many of the likeliest labels, with their probabilities.
        min_confidence: Under this confidence, leave the prediction empty and give a suggestion.
    """
    source, options = _source(data), asdict(batch)
    loaded = topwork.load(model, device=options.pop("device"), precision=options.pop("precision"))
    options |= {"probabilities": probabilities, "top_k": top_k, "min_confidence": min_confidence}
    done = topwork.predict(loaded, source, **options)
    rows = counted(done.rows, "row")
    print(f"Wrote {rows} to {batch.out}, labelled by {loaded.method} ({done}).")


@app.command(sort_key=5)
def embed(model: str, /, *data: str, batch: Batch, input: tuple[str, ...] = ()) -> None:
    """Write each row's embedding. If it is stopped, the same command goes on from where it was.

    Args:
        model: A model or run folder, or the name or folder of a pretrained backbone.
        data: A table, a folder or archive of tables or images, or a pattern such as "logs/*.csv".
        input: For a backbone, the column to embed. Default: the only one of text or images.
    """
    done = topwork.embed(model, _source(data), input=input, **asdict(batch))
    print(f"Wrote {counted(done.rows, 'row')} to {batch.out} ({done}).")


@app.command(sort_key=6)
def export(
    model: Path,
    /,
    *,
    format: str,
    out: Path,
    precision: Literal["fp32", "int8"] = "fp32",
    overwrite: bool = False,
) -> None:
    """Write a model for another library, with its labels and a usage example.

    Args:
        model: A model folder, or a run folder for the model that it stands for.
        format: sentence-transformers, timm or onnx.
        out: A new folder.
        precision: int8 is for onnx.
        overwrite: Replace the export in that folder.
    """
    gap = topwork.export(model, format=format, out=out, precision=precision, overwrite=overwrite)
    print(
        f"Wrote {out}. On made-up rows, its outputs are within {max(gap, 1e-4):.2%} of the "
        f"model's. {out / 'example.py'} shows how to use it."
    )


@app.command(sort_key=3)
def evaluate(
    model: Path,
    data: str,
    /,
    *,
    label: tuple[str, ...] = (),
    slice: tuple[str, ...] = (),
    against: Path | None = None,
    include_trained: bool = False,
    encoding: str | None = None,
    json: bool = False,
    device: Device = "auto",
    precision: ScoringPrecision = "auto",
) -> None:
    """Score a model on labelled rows, with 95% intervals.

    Args:
        model: A model folder, or a run folder for the model that it stands for.
        data: A table, or a folder or zip of class folders.
        label: A column of true labels; repeatable. Default: as in training.
        slice: Score each value of this column; repeatable.
        against: An older model or run. Says whether this one should replace it.
        include_trained: Also score the rows that the model learnt from, which flatters it.
        encoding: The text encoding of the file, such as cp1251. Default: detected.
        json: Print JSON.
        device: Where to compute. auto takes a GPU when there is one.
        precision: auto takes bf16 or fp16 where the hardware is faster with it.
    """
    from topwork.service.report.terminal import show_evaluation

    loaded = topwork.load(model, device=device, precision=precision)
    evaluation = topwork.evaluate(
        loaded,
        data,
        label=label,
        slice=slice,
        against=against,
        include_trained=include_trained,
        encoding=encoding,
    )
    if json:
        print(evaluation.model_dump_json(indent=2))
    else:
        show_evaluation(evaluation)


@app.command(sort_key=4)
def report(
    *runs: Path, out: Path | None = None, no_examples: bool = False, overwrite: bool = False
) -> None:
    """Make a run's report again, or set several runs side by side.

    Args:
        runs: Run folders.
        out: An .html or .md file. Default: in the run folder, or comparison.html for several.
        no_examples: Keep the data's own texts and images out of the report.
        overwrite: Replace the --out file if it exists.
    """
    print(f"Wrote {topwork.report(*runs, out=out, no_examples=no_examples, overwrite=overwrite)}.")


def _source(data: tuple[str, ...]) -> object:
    from topwork.finetune.data.readers.sources import Paths

    if not data:
        raise InputError("Name the data after the model.")
    return Paths(data) if data[1:] else data[0]


def _given(recipe: Recipe | None) -> dict[str, Any]:
    return recipe.model_dump(exclude_unset=True) if recipe else {}


def _train(data: str, files: Files, options: dict[str, Any]) -> None:
    arguments = asdict(files) | options
    (topwork.plan if arguments.pop("dry_run") else topwork.compare)(data, **arguments)
