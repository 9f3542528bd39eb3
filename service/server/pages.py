"""The routes of the web page."""

from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse, Response

from topwork.finetune.core import metrics
from topwork.finetune.core.errors import InputError
from topwork.finetune.models import model_folder
from topwork.service.run_folder import read_results
from topwork.service.server import preview, uploads
from topwork.service.server.api import files_of, jobs_of, online_of
from topwork.service.server.auth import SESSION_SECONDS
from topwork.service.server.job_service import JobService
from topwork.service.server.rendering import page

JOBS_A_PAGE, CLASSES_SHOWN = 25, 5
router = APIRouter(include_in_schema=False)


@router.get("/sign-in")
def sign_in_page() -> Response:
    return page("sign-in")


@router.post("/sign-in")
def sign_in(request: Request, token: Annotated[str, Form()] = "") -> Response:
    ours, is_tls = request.app.state.token, request.url.scheme == "https"
    if not ours.matches(token):
        return page("sign-in", 401, is_wrong=True)
    response, session = _go_to("/"), ours.new_session()
    response.set_cookie(ours.cookie, session, SESSION_SECONDS, secure=is_tls, httponly=True)
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    response = _go_to("/sign-in")
    response.delete_cookie(request.app.state.token.cookie)
    return response


@router.get("/")
def front_page(request: Request, older: int = 0) -> Response:
    service, older = jobs_of(request), min(max(older, 0), 2**31)
    jobs = service.store.jobs(JOBS_A_PAGE + 1, older)
    more = older + JOBS_A_PAGE if len(jobs) > JOBS_A_PAGE else None
    return page("front", jobs=jobs[:JOBS_A_PAGE], more=more, models=service.given_models)


@router.post("/uploads")
def upload(request: Request, data: UploadFile) -> Response:
    saved = uploads.save(jobs_of(request).store.home, files_of(data=data))
    return _go_to(f"/uploads/{saved.path.name}")


@router.get("/uploads/{name}")
def preview_page(request: Request, name: str) -> Response:
    found = uploads.find(jobs_of(request).store.home, name)
    return page("preview", upload=name, preview=preview.of(found))


@router.post("/uploads/{name}")
def start(
    request: Request,
    name: str,
    label: Annotated[str | None, Form()] = None,
    ignore: Annotated[list[str] | None, Form()] = None,
    time_limit: Annotated[str | None, Form()] = None,
) -> Response:
    ignored = [column for column in ignore or () if column != label]
    given = {"label": label, "ignore": ignored, "time_limit": time_limit}
    service, options = jobs_of(request), {option: each for option, each in given.items() if each}
    return _go_to(f"/jobs/{service.start(uploads.find(service.store.home, name), options).id}")


@router.get("/jobs/{name}")
def job_page(request: Request, name: str) -> Response:
    return _job_page(jobs_of(request), name)


@router.post("/jobs/{name}/try")
async def try_model(request: Request, name: str) -> Response:
    model, row = await online_of(request).models.get((name, None)), {}
    async with request.form() as form:  # Fields are numbered, since a form mangles some names.
        for number, column in enumerate(model.roles.inputs, 1):
            cell = form.get(str(number), "")
            row[column] = cell if isinstance(cell, str) else await cell.read()
    try:
        (answer,) = await online_of(request).predict((name, None), [row], probabilities=True)
    except InputError as error:
        answer = {"error": str(error)}
    chances = [(key[2:], each) for key, each in answer.items() if key.startswith("p_") and each]
    likeliest = sorted(chances, key=lambda pair: -pair[1])[:CLASSES_SHOWN]
    typed = {column: cell for column, cell in row.items() if isinstance(cell, str)}
    trial = {"typed": typed, "answer": answer, "chances": likeliest}
    return await run_in_threadpool(_job_page, jobs_of(request), name, **trial)


@router.post("/batches")
def label_file(request: Request, model: Annotated[str, Form()], data: UploadFile) -> Response:
    job = jobs_of(request).submit("predict", files_of(data=data), {}, model)
    return _go_to(f"/jobs/{job.id}")


@router.post("/jobs/{name}/cancel")
def cancel(request: Request, name: str) -> Response:
    jobs_of(request).store.cancel(name)
    return _go_to(f"/jobs/{name}")


@router.post("/jobs/{name}/retry")
def retry(request: Request, name: str) -> Response:
    return _go_to(f"/jobs/{jobs_of(request).retry(name).id}")


@router.post("/jobs/{name}/delete")
def delete(request: Request, name: str) -> Response:
    jobs_of(request).delete(name)
    return _go_to("/")


def _job_page(service: JobService, name: str, **trial: Any) -> Response:
    """A model that the operator gave has the same page, without a job."""
    job = None if name in service.given_models else service.store.job(name)
    values: dict[str, Any] = {"results": None, "inputs": None, "answer": None, "typed": {}}
    if job is None or (job.status == "succeeded" and job.kind != "predict"):
        values["inputs"] = model_folder.inputs_in(service.model_of(name))
    if job and values["inputs"]:
        results = values["results"] = read_results(service.run_of(name))
        values["metric"] = metrics.title(results.metric)
    has_workers = bool(service.store.workers())
    return page("job", name=name, job=job, has_workers=has_workers, **values | trial)


def _go_to(path: str) -> Response:
    return RedirectResponse(path, 303)
