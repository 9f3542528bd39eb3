"""What the operator chooses, and the limits that clients are held to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from topwork.finetune.core.recipe import Device, Precision

MAX_REQUEST_BYTES = 2**25
"""Of any request that is not an upload."""
MAX_ROWS_A_REQUEST = 1_000
MAX_WAITING_ROWS, MAX_WAITING_CHARACTERS = 4_096, 2**28
"""For online prediction, over all clients."""
DEFAULT_PORT = 8000

Positive = Parameter(validator=validators.Number(gt=0))


@Parameter(name="*")
@dataclass(frozen=True)
class Site:
    """What a server and its workers have in common."""

    home: Path = Path("topwork-home")
    """The folder of all uploads and results. Default: topwork-home."""
    database_url: Annotated[str | None, Parameter(env_var="TOPWORK_DATABASE_URL")] = None
    """postgresql://USER@HOST/NAME, for several machines. Default: SQLite, in the home folder."""
    device: Device = "auto"
    """Where to compute. auto takes every GPU, with one job on each."""
    takeover_seconds: Annotated[float, Positive] = 30
    """A worker that is silent for this long loses its job to another. Default: 30."""


@Parameter(name="*")
@dataclass(frozen=True)
class Serving:
    host: str = "127.0.0.1"
    """The address to listen on. Default: this machine alone."""
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**16))] = DEFAULT_PORT
    """Default: 8000. 0 takes a free one."""
    model: tuple[Path, ...] = ()
    """A model or run folder to serve, under its folder's name; repeatable."""
    allow: tuple[str, ...] = ()
    """A backbone beyond the catalogue, or a tiktoken encoding, that jobs may name; repeatable."""
    no_worker: bool = False
    """Leave all jobs to topwork worker."""
    precision: Precision = "auto"
    """Of online prediction."""
    model_gib: Annotated[float, Positive] = 4
    """The memory for the models of online prediction. Default: 4."""
    upload_gib: Annotated[float, Positive] = 10
    """The most that one job may upload. Default: 10."""
    queue_length: Annotated[int, Positive] = 100
    """The most jobs that may wait. Default: 100."""
