"""`topwork serve` and `topwork worker`."""

from importlib.util import find_spec

from topwork.finetune.core.errors import InputError
from topwork.service.server.settings import Serving, Site

EXTRA = ("dbos", "fastapi", "httpx", "prometheus_client", "python_multipart", "uvicorn")


def serve(*, site: Site | None = None, serving: Serving | None = None) -> None:
    """Start the web page, the HTTP API and a worker. TOPWORK_TOKEN sets the token."""
    require_extra("topwork serve")
    from topwork.service.server import app

    app.serve(site or Site(), serving or Serving())


def worker(*, site: Site | None = None) -> None:
    """Take jobs from a server's queue. It needs the same database and home folder."""
    require_extra("topwork worker")
    from topwork.service.server import app

    app.work(site or Site())


def require_extra(command: str) -> None:
    if not all(map(find_spec, EXTRA)):
        raise InputError(f'{command} needs the serve extra. In a clone: pip install ".[serve]"')
