"""Keep one worker process alive for each device of this machine."""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from sqlalchemy.exc import DBAPIError

from topwork.finetune.backbones.hardware import Hardware
from topwork.service.server import processes
from topwork.service.server.settings import Site
from topwork.service.server.store import Store

SECONDS_TO_LEAVE, SECONDS_BEFORE_A_RESTART = 5, 1
TEMPORARY = tempfile.gettempdir()
"""As it was before the server chose another, for uploads."""
log = logging.getLogger(__name__)


@contextmanager
def working(site: Site, store: Store) -> Iterator[None]:
    hardware, stop = Hardware.choose(site.device), threading.Event()
    keepers = [
        threading.Thread(target=_keep, args=(site, store, hardware.device.type, view, stop))
        for view in (_one_gpu_each() if hardware.is_cuda else [{}])
    ]
    for keeper in keepers:
        keeper.start()
    try:
        yield
    finally:
        stop.set()
        for keeper in keepers:
            keeper.join()


def _one_gpu_each() -> list[dict[str, str]]:
    count, allotted = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = allotted.split(",")[:count] if allotted else map(str, range(count))
    threads = str(max(1, torch.get_num_threads() // count))
    return [{"CUDA_VISIBLE_DEVICES": name, "OMP_NUM_THREADS": threads} for name in names]


def _keep(
    site: Site, store: Store, device: str, view: dict[str, str], stop: threading.Event
) -> None:
    while not stop.is_set():
        name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        scratch = tempfile.mkdtemp(prefix="topwork-", dir=TEMPORARY)
        # In the environment, the database's password is hidden from other users' `ps`.
        environment = view | {"TOPWORK_DATABASE_URL": site.database_url or ""}
        arguments = name, store.home.path, device, site.takeover_seconds, scratch
        with processes.start(
            "worker", *arguments, environment=environment, start_new_session=True
        ) as worker:
            while worker.poll() is None and not stop.wait(0.1):
                pass
            worker.terminate()
            with suppress(subprocess.TimeoutExpired):
                worker.wait(SECONDS_TO_LEAVE)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)  # Its job too.
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(DBAPIError):  # The other workers then notice its silence.
            store.dismiss([name])
        if not stop.wait(SECONDS_BEFORE_A_RESTART):
            log.warning("worker restarted", extra={"worker": name, "status": worker.returncode})
