"""What a client orders, and what it is told of a job."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from topwork.finetune.core.recipe import Encoding, Repeatable, ScoringPrecision

Kind = Literal["compare", "fit", "predict"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("queued", "running")


class HTTPError(Exception):
    """A request that will not be met, and the HTTP status that says why."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class PredictOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    method: str | None = None
    """Whose model to use. Default: the best one's."""
    format: Literal["csv", "tsv", "jsonl", "parquet"] = "csv"
    """Of the output. Default: csv."""
    probabilities: bool = False
    """Add a p_<label> column for each class."""
    top_k: Annotated[int, Field(gt=0)] | None = None
    """Add this many of the likeliest labels, with their probabilities."""
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    """Under this confidence, leave the prediction empty and give a suggestion."""
    keep: Repeatable = ()
    """An input column to copy to the output; repeatable. Default: all."""
    encoding: Encoding | None = None
    """The text encoding of the file, such as cp1251. Default: detected."""
    precision: ScoringPrecision = "auto"
    """auto takes bf16 or fp16 where that is faster. int8 is checked against fp32."""


class JobRequest(BaseModel):
    """Kept as job.json."""

    kind: Kind
    files: dict[str, str]
    """The name in the job's input folder of data, and of any test, validation and unlabelled."""
    options: dict[str, JsonValue]
    model: str | None = None
    model_folder: str | None = None
    """From the home folder, unless the operator gave it."""
    fingerprint: str = ""
    """Of the files, by which a repeated submission is known."""


class Progress(BaseModel):
    stage: str
    done: int = 0
    total: int = 0


class Outcome(BaseModel):
    attempt: str = ""
    """The one whose files count."""
    error: str | None = None
    summary: list[str] = []


class Job(BaseModel):
    id: str
    kind: Kind
    status: Status
    data: str
    options: dict[str, JsonValue]
    model: str | None
    created: datetime
    started: datetime | None
    ended: datetime | None
    progress: Progress | None
    """While it runs."""
    error: str | None
    summary: list[str]
    """The verdict of a run, or the counts of a batch job."""
