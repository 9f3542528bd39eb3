"""Put the server together, and run it or a machine's workers until they are told to stop."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from contextlib import nullcontext
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.errors import InputError
from topwork.service.server import api, error_responses, logs, monitoring, pages, worker_pool
from topwork.service.server.auth import AuthMiddleware, Token
from topwork.service.server.job_service import JobService
from topwork.service.server.model_cache import ModelCache
from topwork.service.server.online import Online
from topwork.service.server.settings import Serving, Site
from topwork.service.server.store import Store

SECONDS_FOR_OPEN_REQUESTS = 10
log = logging.getLogger(__name__)


def serve(site: Site, serving: Serving) -> None:
    listener, store = _listening(serving.host, serving.port), _opened(site)
    given = os.environ.get("TOPWORK_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(24)
    app = make_app(site, serving, store, Token(token))
    for name in app.state.service.given_models:
        asyncio.run(app.state.online.models.get((name, None)))
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=SECONDS_FOR_OPEN_REQUESTS,
    )
    host, port, *_ = listener.getsockname()
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Topwork is at {address}, with its state in {store.home.path}.", flush=True)
    if not given:
        print(f"Token: {token}\nSign in: {address}/sign-in#{token}", flush=True)
    _stop_on_a_signal()  # uvicorn stops, and then raises the signal again.
    tempfile.tempdir = str(store.home.incoming)  # Uploads spool here: /tmp may be memory.
    with nullcontext() if serving.no_worker else worker_pool.working(site, store):
        uvicorn.Server(config).run([listener])
    log.info("stopped")


def work(site: Site) -> None:
    stop = _stop_on_a_signal()
    with worker_pool.working(site, _opened(site)):
        stop.wait()
    log.info("stopped")


def make_app(site: Site, serving: Serving, store: Store, token: Token) -> FastAPI:
    refusal = {"model": error_responses.Fault, "description": "The cause of a refusal"}
    app = FastAPI(
        title="Topwork",
        version=version("topwork"),
        docs_url=None,  # These pages load their scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": refusal},
        generate_unique_id_function=lambda route: route.name,
    )
    state = app.state
    state.token, state.service = token, JobService(store, serving)
    hardware = Hardware.choose(site.device, serving.precision)
    state.online = Online(ModelCache(state.service.model_of, hardware, serving.model_gib * 2**30))
    state.registry = monitoring.registry_of(store, state.online)
    app.include_router(api.router)
    app.include_router(pages.router)
    for kind in (*error_responses.EXPECTED, Exception):
        app.add_exception_handler(kind, error_responses.answer_to)
    app.add_middleware(AuthMiddleware, token, int(serving.upload_gib * 2**30))
    app.add_middleware(monitoring.Monitor, state.registry)
    description = app.openapi()  # FastAPI keeps it, with these changes.
    description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"token": []}]
    return app


def _opened(site: Site) -> Store:
    logs.as_json()
    store = Store(site)
    store.open()
    return store


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"{host}:{port} cannot be listened on ({error.strerror}). Give another --port."
        ) from None


def _stop_on_a_signal() -> threading.Event:
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    return stop
