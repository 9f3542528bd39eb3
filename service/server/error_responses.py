"""Every fault as its cause: in JSON, or on a page for a person. Never as a traceback."""

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from topwork.finetune.core.errors import InputError, is_disk_full, listed
from topwork.service.server.jobs import HTTPError
from topwork.service.server.rendering import page

EXPECTED = (
    HTTPError,
    InputError,
    HTTPException,
    RequestValidationError,
    OperationalError,
    ClientDisconnect,
)
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Fault(BaseModel):
    error: str


def answer_to(request: Request, error: Exception) -> Response:
    status, cause = _explained(error)
    cause = cause.encode(errors="replace").decode()
    is_for_a_person = "text/html" in request.headers.get("accept", "")
    if is_for_a_person and not request.scope["path"].startswith("/v1/"):
        response = page("sign-in", status) if status == 401 else page("fault", status, cause=cause)
    else:
        response = JSONResponse({"error": cause}, status)
    response.headers.update(getattr(error, "headers", None) or HEADERS.get(status, {}))
    return response


def _explained(error: Exception) -> tuple[int, str]:
    if is_disk_full(error):
        return 507, "The server's disk is full. Delete some jobs, and try again."
    match error:
        case HTTPError(status=status):
            return status, str(error)
        case InputError():
            return 422, str(error)
        case HTTPException(status_code=status, detail=detail):
            return status, f"{detail.removesuffix('.')}."
        case RequestValidationError():
            faults = (
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
            )
            return 422, f"{listed(faults, 5)}."
        case OperationalError():
            return 503, "The job store's database cannot be reached. Try again shortly."
        case ClientDisconnect():
            return 400, "The request was cut short."
    return 500, f"The server failed ({type(error).__name__}). Its log has the details."
