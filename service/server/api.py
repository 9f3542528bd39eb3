"""The HTTP API."""

import tempfile
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Header, Query, Request, UploadFile
from fastapi.responses import FileResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json
from starlette.background import BackgroundTask

from topwork.finetune.core.errors import InputError, first_line
from topwork.finetune.models import model_folder
from topwork.service import run_folder
from topwork.service.server.job_service import JobService
from topwork.service.server.jobs import HTTPError, Job, Kind
from topwork.service.server.online import Online
from topwork.service.server.settings import MAX_ROWS_A_REQUEST
from topwork.service.server.uploads import Files

REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
Cell = str | int | float | bool | None
router = APIRouter()


class Rows(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: list[dict[str, Cell]] = Field(min_length=1, max_length=MAX_ROWS_A_REQUEST)
    """Each has the model's input columns. An image is its file's bytes in base64."""
    probabilities: bool = False
    method: str | None = None


class Predictions(BaseModel):
    predictions: list[dict[str, Any]]
    """For each row, the columns that `topwork predict` adds."""


class ServedModel(BaseModel):
    inputs: dict[str, str]
    classes: list[str]


def jobs_of(request: Request) -> JobService:
    return request.app.state.service


def online_of(request: Request) -> Online:
    return request.app.state.online


def files_of(**uploads: UploadFile | None) -> Files:
    return {part: (each.filename or "", each.file) for part, each in uploads.items() if each}


@router.post("/v1/models/{model}/predict", response_model=Predictions)
async def predict(request: Request, model: str, body: Rows) -> Response:
    """Label rows now, with a finished job's model or one given to `topwork serve --model`."""
    key = model, body.method
    answers = await online_of(request).predict(key, body.rows, probabilities=body.probabilities)
    return JSONResponse({"predictions": answers})


@router.get("/v1/models/{model}")
def describe_model(request: Request, model: str, method: str | None = None) -> ServedModel:
    """The columns that a model reads, with their kinds, and its classes."""
    folder = jobs_of(request).model_of(model, method)
    inputs, task = model_folder.inputs_in(folder), model_folder.task_in(folder)
    return ServedModel(inputs=inputs, classes=task.classes)


@router.get("/healthz", openapi_extra={"security": []})
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_LATEST)


@router.post("/v1/jobs", status_code=202)
def submit_job(
    request: Request,
    kind: Annotated[Kind, Form()],
    data: UploadFile,
    test: UploadFile | None = None,
    validation: UploadFile | None = None,
    unlabelled: UploadFile | None = None,
    options: Annotated[str, Form(description="A JSON object.")] = "{}",
    model: Annotated[str | None, Form(description="For predict: a finished job's id.")] = None,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Job:
    files = files_of(data=data, test=test, validation=validation, unlabelled=unlabelled)
    return jobs_of(request).submit(kind, files, _parsed(options), model, idempotency_key)


@router.get("/v1/jobs")
def list_jobs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1_000)] = 50,
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> list[Job]:
    """Newest first."""
    return jobs_of(request).store.jobs(limit, offset)


@router.get("/v1/jobs/{job}")
def show_job(request: Request, job: str) -> Job:
    return jobs_of(request).store.job(job)


@router.post("/v1/jobs/{job}/cancel")
def cancel_job(request: Request, job: str) -> Job:
    """A job that has ended is left as it is."""
    jobs_of(request).store.cancel(job)
    return show_job(request, job)


@router.post("/v1/jobs/{job}/retry", status_code=202)
def retry_job(request: Request, job: str) -> Job:
    """A new job, which goes on from what a failed or cancelled one had done."""
    return jobs_of(request).retry(job)


@router.delete("/v1/jobs/{job}", status_code=204)
def delete_job(request: Request, job: str) -> None:
    """Remove a job that has ended, with its uploads and its models."""
    jobs_of(request).delete(job)


@router.get("/v1/jobs/{job}/log", response_class=Response)
def download_log(
    request: Request, job: str, start: Annotated[int, Query(ge=0, lt=2**40)] = 0
) -> Response:
    """From byte `start`."""
    store, text = jobs_of(request).store, b""
    if (log := store.home.job(store.job(job).id).log).exists():
        with log.open("rb") as file:
            file.seek(start)
            text = file.read()
    return Response(text, media_type="text/plain")


@router.get("/v1/jobs/{job}/report", response_class=FileResponse)
def download_report(request: Request, job: str, format: Literal["html", "md"] = "html") -> Response:
    report = jobs_of(request).run_of(job) / f"report.{format}"
    return FileResponse(report, headers={"Content-Security-Policy": REPORT_POLICY})


@router.get("/v1/jobs/{job}/results", response_class=FileResponse)
def download_results(request: Request, job: str) -> Response:
    return FileResponse(jobs_of(request).run_of(job) / run_folder.RESULTS)


@router.get("/v1/jobs/{job}/predictions", response_class=FileResponse)
def download_predictions(request: Request, job: str, method: str | None = None) -> Response:
    """A predict job's output. Of a run, a method's predictions on the test rows."""
    service = jobs_of(request)
    if (found := service.store.job(job)).kind == "predict":
        (file,) = service.store.result(job).glob("predictions.*")
        name = f"{Path(found.data).stem}-labelled{file.suffix}"
        return FileResponse(file, filename=name)
    name = service.model_of(job, method or run_folder.read_results(service.run_of(job)).tested).name
    file = service.run_of(job) / run_folder.PREDICTIONS / f"{name}.parquet"
    if not file.exists():
        raise HTTPError(404, "This model learnt from the test rows, so it has no predictions.")
    return FileResponse(file, filename=f"test-{file.name}")


@router.get("/v1/jobs/{job}/model", response_class=FileResponse)
def download_model(request: Request, job: str, method: str | None = None) -> Response:
    """The run's model, or a method's, as a zip of a folder that is named after the method."""
    service = jobs_of(request)
    folder = service.model_of(service.store.job(job).id, method)
    name = folder.name if method else run_folder.read_results(service.run_of(job)).best
    zipped = tempfile.NamedTemporaryFile()  # noqa: SIM115 - It goes once it has been sent.
    with zipfile.ZipFile(zipped, "w") as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, Path(name, file.relative_to(folder)))
    zipped.flush()
    closing = BackgroundTask(zipped.close)
    return FileResponse(zipped.name, filename=f"{name}.zip", background=closing)


def _parsed(options: str) -> dict[str, Any]:
    try:
        parsed = from_json(options)
    except ValueError as error:
        raise InputError(f"options is not JSON ({first_line(error)}).") from None
    if not isinstance(parsed, dict):
        raise InputError('options must be a JSON object, such as {"label": "team"}.')
    return parsed
