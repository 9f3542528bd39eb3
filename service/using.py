"""The public functions that put a model to use."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import pyarrow as pa

from topwork.finetune import team
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.recipe import Device, Kind, Recipe, ScoringPrecision
from topwork.finetune.data.examples import StrPath
from topwork.finetune.data.readers import in_memory, sources
from topwork.finetune.data.streams import Stream
from topwork.finetune.models.model import Model
from topwork.service import loading
from topwork.service.batch import embedding
from topwork.service.batch.job import Job, Work, check_output
from topwork.service.batch.predicting import predicting
from topwork.service.batch.stats import BatchResult
from topwork.service.report.progress import showing_progress


def predict(
    model: Model | StrPath,
    data: object,
    *,
    out: StrPath | None = None,
    probabilities: bool = False,
    top_k: int | None = None,
    min_confidence: float | None = None,
    keep: str | Sequence[str] = (),
    encoding: str | None = None,
    devices: int = 1,
    overwrite: bool = False,
    quiet: bool = False,
) -> pa.Table | BatchResult:
    """The data's columns with a prediction for each row, as a table or written to `out`."""

    def prepare() -> tuple[Work, Stream]:
        loaded = loading.loaded(model)
        work = predicting(
            loaded, probabilities=probabilities, top_k=top_k, min_confidence=min_confidence
        )
        return work, _stream(data, loaded.roles.inputs, encoding)

    return _run(prepare, data, out, keep, devices, overwrite, quiet)


def embed(
    model: Model | StrPath,
    data: object,
    *,
    out: StrPath | None = None,
    input: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    encoding: str | None = None,
    device: Device = "auto",
    precision: ScoringPrecision = "auto",
    devices: int = 1,
    overwrite: bool = False,
    quiet: bool = False,
) -> pa.Table | BatchResult:
    """The same with an embedding for each row, by a model or by a backbone of this name."""

    def prepare() -> tuple[Work, Stream]:
        if not isinstance(model, Model) and not loading.is_saved_in(Path(model).expanduser()):
            hardware = loading.hardware_to_score(device, precision)
            stream = _stream(data, dict.fromkeys(_names(input) or ["text"], "text"), encoding)
            return embedding.by_backbone(str(model), stream.head(), _names(input), hardware), stream
        if input:
            raise InputError("A model reads the columns that it learnt from. Leave out --input.")
        load = partial(loading.load, device=device, precision=precision)
        work = embedding.by_model(model if isinstance(model, Model) else load(model))
        return work, _stream(data, work.pipeline.roles.inputs, encoding)

    return _run(prepare, data, out, keep, devices, overwrite, quiet)


def export(
    model: StrPath,
    *,
    format: str,
    out: StrPath,
    precision: Literal["fp32", "int8"] = "fp32",
    overwrite: bool = False,
) -> float:
    """Write a model for another library. Return how far its outputs were from the model's."""
    from topwork.service import export

    if precision not in ("fp32", "int8"):
        raise InputError(f"--precision cannot be {precision} for an export. Use fp32 or int8.")
    loaded, folder = loading.load(model, device="cpu", precision="fp32"), Path(out).expanduser()
    return export.export(
        loaded, format.lower(), folder, int8=precision == "int8", overwrite=overwrite
    )


def _run(
    prepare: Callable[[], tuple[Work, Stream]],
    data: object,
    out: StrPath | None,
    keep: str | Sequence[str],
    devices: int,
    overwrite: bool,
    quiet: bool,
) -> pa.Table | BatchResult:
    if path := Path(out).expanduser() if out else None:
        check_output(path, data, overwrite=overwrite)
    with showing_progress(quiet=quiet):
        work, stream = prepare()
        job = Job(work, stream, _names(keep))
        with team.of(Recipe.from_options({"devices": devices}).devices, work.pipeline.hardware):
            return job.to_file(path) if path else job.to_table()


def _stream(data: object, inputs: Mapping[str, Kind], encoding: str | None) -> Stream:
    if not isinstance(data, str | os.PathLike | sources.Paths):
        data = in_memory.as_table(data, inputs)
    return sources.stream(data, inputs, Recipe.from_options({"encoding": encoding}).encoding)


def _names(given: str | Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given
