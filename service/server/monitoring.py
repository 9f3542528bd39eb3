"""Prometheus metrics, and a log line for each request."""

import logging
import time
from functools import partial

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from topwork.service.server.jobs import ACTIVE, Status
from topwork.service.server.online import Online
from topwork.service.server.store import Store

METHODS = ("GET", "POST", "DELETE", "HEAD")
log = logging.getLogger(__name__)


def registry_of(store: Store, online: Online) -> prometheus.CollectorRegistry:
    def count(status: Status) -> int:
        return len(store.in_state(status))

    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    gauge = partial(prometheus.Gauge, namespace="topwork", registry=registry)
    jobs = gauge("jobs", "Jobs that have not ended.", ["status"])
    for status in ACTIVE:
        jobs.labels(status).set_function(partial(count, status))
    gauge("workers", "Workers that are alive.").set_function(lambda: len(store.workers()))
    gauge("waiting_rows", "Rows of online requests.").set_function(lambda: online.waiting_rows)
    gauge("model_bytes", "Memory of the loaded models.").set_function(lambda: online.models.bytes)
    return registry


class Monitor:
    """It records a request's route, and not its address, in which a client may put a secret."""

    def __init__(self, app: ASGIApp, registry: prometheus.CollectorRegistry) -> None:
        self._app, labels = app, ["method", "route", "status"]
        self._seconds = prometheus.Histogram(
            "topwork_request_seconds", "The time to answer.", labels, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, note_status)
        finally:
            seconds = time.perf_counter() - started
            method = scope["method"] if scope["method"] in METHODS else "other"
            facts = {"method": method, "route": getattr(scope.get("route"), "path", "")}
            self._seconds.labels(*facts.values(), status).observe(seconds)
            log.info("request", extra=facts | {"status": status, "seconds": round(seconds, 4)})
