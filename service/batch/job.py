"""Run a pipeline over a stream of any length. Reading, the network and writing overlap."""

import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import torch

from topwork.finetune import team
from topwork.finetune.core.atomic import check_free
from topwork.finetune.core.errors import InputError, counted, is_disk_full
from topwork.finetune.core.events import notice, stage
from topwork.finetune.data import writers
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.images import IMAGE
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.data.streams import CHUNK_ROWS, Stream
from topwork.finetune.models.inference import shared_out
from topwork.finetune.models.pipeline import Encoded, Outputs, Pipeline, Selected
from topwork.service.batch import shards
from topwork.service.batch.stats import TRUNCATED, BatchResult, JobStats

ROWS_OF_A_BACKBONE = {"text": 2_048, "image": 256}
"""In a shard: seconds of work on a CPU, and enough to find rows of like length in."""
MAX_OUTPUTS_OF_A_SHARD = 2**22


@dataclass(frozen=True)
class Work:
    verb: str
    pipeline: Pipeline
    answer: Callable[[Outputs], pa.Table]
    identity: object
    """Of the model and of the options that change the answers."""
    profile: DataProfile | None = None


class Shard(NamedTuple):
    examples: Examples
    selected: Selected
    path: Path | None
    content: Encoded | pa.Table
    """What the network is to read, or the answers of an earlier job."""


class Job:
    def __init__(self, work: Work, stream: Stream, keep: Sequence[str]) -> None:
        self._work, self._stream, head = work, stream, stream.head()
        self._kept = list(dict.fromkeys(map(head.require, keep))) or _own_columns(head)
        # A missing column is named before any work.
        work.pipeline.select(next(stream.in_slices(max(1, len(head))), head))
        nothing = work.answer(Outputs(torch.zeros(0, work.pipeline.width), {}))
        self._no_rows = self._joined(head.table[:0], nothing)
        self._identity = work.identity, version("topwork")
        work.pipeline.check(stream)

    def to_table(self) -> pa.Table:
        tables = [self._no_rows]
        self._run(tables.append, None)
        return pa.concat_tables(tables)

    def to_file(self, out: Path, shared: Path | None = None) -> BatchResult:
        """`shared` holds the shards of a job that is not this process's alone."""
        if out.exists() and any(map(out.samefile, self._stream.files)):
            raise InputError(f"--out {out} is a part of the input. Give another name.")
        identity = repr((self._identity, self._work.pipeline.hardware))
        try:
            place = nullcontext(self._in(shared)) if shared else shards.kept_beside(out, identity)
            with place as kept, writers.writing(out, self._no_rows.schema, kept.folder) as write:
                return self._run(write, kept)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise OSError(
                f"There is no room to write {out}. Make some and run the same command again: "
                "it goes on from the rows that are done."
            ) from error

    def take_shards(self, shared: Path, claims: Path) -> int:
        """Answer the shards that no other process has claimed, and count them.

        Nobody waits for a claim: `to_file` itself answers any shard that is still missing.
        """
        kept, taken = self._in(shared), 0
        with stage(self._work.verb, self._stream.rows) as advance:
            for number, examples in enumerate(self._runs()):
                if shards.claim(claims, number):
                    self._answers(self._shard(number, examples, kept), kept)
                    taken += 1
                advance(len(examples))
        return taken

    def _in(self, shared: Path) -> shards.Shards:
        shared.mkdir(exist_ok=True)
        return shards.Shards(shared, repr(self._identity))

    def _run(self, write: writers.Write, kept: shards.Shards | None) -> BatchResult:
        work, started = self._work, time.perf_counter()
        stats = JobStats(self._stream, work.pipeline.roles, work.profile)
        written: Future[None] | None = None
        made = (self._shard(*run, kept) for run in enumerate(self._runs()))
        with (
            shared_out(work.pipeline.network, work.pipeline.hardware),
            stage(work.verb, self._stream.rows) as advance,
            ThreadPoolExecutor(1) as scribe,
            closing(_one_ahead(made)) as coming,
        ):
            for shard in coming:
                answers = self._answers(shard, kept)
                stats.add(shard.examples, shard.selected, answers, answers is shard.content)
                if written:
                    written.result()
                written = scribe.submit(write, self._joined(shard.examples.table, answers))
                advance(len(answers))
            if written:
                written.result()
        if kept and kept.stale:
            notice(
                "The input, the model or the options have changed since this job was stopped, "
                f"so {counted(kept.stale, 'shard')} of it had to be done again."
            )
        return stats.summed_up(time.perf_counter() - started)

    def _runs(self) -> Iterator[Examples]:
        return self._stream.in_slices(_shard_rows(self._work.pipeline))

    def _shard(self, number: int, examples: Examples, kept: shards.Shards | None) -> Shard:
        pipeline = self._work.pipeline
        selected = pipeline.select(examples)
        path = kept.path_for(number, selected) if kept else None
        done = kept.read(path) if kept and path else None
        return Shard(examples, selected, path, pipeline.encode(selected) if done is None else done)

    def _answers(self, shard: Shard, kept: shards.Shards | None) -> pa.Table:
        if not isinstance(shard.content, Encoded):
            return shard.content
        outputs = self._work.pipeline.run(shard.content)
        counts = {TRUNCATED: str(len(outputs.truncated))}  # Kept with the shard, for a later try.
        answers = self._work.answer(outputs).replace_schema_metadata(counts)
        if kept and shard.path:
            kept.write(shard.path, answers)
        return answers

    def _joined(self, given: pa.Table, answers: pa.Table) -> pa.Table:
        """The input's own columns, then the answers, row for row."""
        for place, name in enumerate(self._kept):
            free = name
            while free in answers.column_names or (free != name and free in self._kept):
                free = f"input_{free}"
            answers = answers.add_column(place, free, given[name])
        return answers.replace_schema_metadata()


def check_output(out: Path, data: object, *, overwrite: bool) -> None:
    writers.writer_for(out)
    if not out.exists():
        nearest = next(folder for folder in out.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{out} cannot be written. Give another --out.")
    elif isinstance(data, str | os.PathLike) and Path(data).exists() and out.samefile(data):
        raise InputError(f"--out {out} is the input itself. Give another name.")
    check_free(out, overwrite=overwrite)


def _shard_rows(pipeline: Pipeline) -> int:
    modalities, has_backbone = pipeline.roles.modalities, pipeline.network.encoder
    slow = modalities.keys() if has_backbone else modalities.keys() & {"image"}
    limits = (team.size() * ROWS_OF_A_BACKBONE.get(modality, CHUNK_ROWS) for modality in slow)
    return max(1, min(CHUNK_ROWS, MAX_OUTPUTS_OF_A_SHARD // pipeline.width, *limits))


def _own_columns(examples: Examples) -> list[str]:
    if examples.is_folder:
        return ["path"]
    return [field.name for field in examples.table.schema if field.type != IMAGE]


def _one_ahead[T](items: Iterator[T]) -> Generator[T]:
    """Make each item in another thread, while the one before it is in use."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
