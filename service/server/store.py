"""The job store: DBOS's queue, the workers that are alive, and the home folder beside them."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sql
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowStatus
from dbos import error as dbos_errors

from topwork.finetune.core.atomic import write_text
from topwork.finetune.core.errors import InputError, first_line
from topwork.service.server.home import ID, Home
from topwork.service.server.jobs import HTTPError, Job, Outcome, Status
from topwork.service.server.settings import Site

FORMAT = 1
"""Of the tables, the home folder and the workflows' steps. It is DBOS's application version too."""
APPLICATION, QUEUE = "topwork", "jobs"
STATES: dict[str, Status] = {
    "ENQUEUED": "queued",
    "PENDING": "running",
    "SUCCESS": "succeeded",
    "CANCELLED": "cancelled",
}

_tables = sql.MetaData()
IDENTITY = sql.Table(
    "topwork_store", _tables, sql.Column("format", sql.Integer), sql.Column("home", sql.Text)
)
WORKERS = sql.Table(
    "topwork_workers",
    _tables,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("beats", sql.BigInteger),
)


class Store:
    def __init__(self, site: Site) -> None:
        self.home = Home(site.home.expanduser().resolve())
        url = _address(site.database_url, self.home.path)
        self.url = url.render_as_string(hide_password=False)
        self._engine = sql.create_engine(url, pool_pre_ping=True)
        self._queue = DBOSClient(
            system_database_url=self.url,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )

    def open(self) -> None:
        """Make what is missing, and refuse what is not ours."""
        try:
            self.home.make()
            with self.home.lock():
                self._check_identity()
                DBOS.migrate(self.url)
        except (sql.exc.DBAPIError, dbos_errors.DBOSException) as error:
            reason = first_line(getattr(error, "orig", error))
            raise InputError(f"The job store cannot be opened ({reason}).") from None
        self._queue.register_queue(QUEUE, worker_concurrency=1, polling_interval_sec=0.5)

    def enqueue(self, workflow: str, name: str, *arguments: str) -> None:
        """A name that is in use is left as it is."""
        where = {"queue_name": QUEUE, "workflow_name": workflow, "app_version": str(FORMAT)}
        self._queue.enqueue({**where, "workflow_id": name}, *arguments)  # type: ignore[typeddict-item]

    def job(self, name: str) -> Job:
        return self._job(self._record(name))

    def jobs(self, limit: int, offset: int = 0) -> list[Job]:
        """Newest first."""
        records = self._queue.list_workflows(name="job", limit=limit, offset=offset, sort_desc=True)
        return [self._job(each) for each in records if self._has_files(each.workflow_id)]

    def in_state(self, *states: Status) -> list[str]:
        wanted = [name for name, status in STATES.items() if status in states]
        return [each.workflow_id for each in self._queue.list_workflows(name="job", status=wanted)]

    def status(self, name: str) -> Status | None:
        records = self._queue.list_workflows(workflow_ids=[name])
        return _status(records[0]) if records else None

    def result(self, name: str) -> Path:
        """The folder of the attempt that succeeded."""
        if (status := _status(record := self._record(name))) != "succeeded":
            raise HTTPError(409, f"Job {name} has no result: its status is {status}.")
        return self.home.job(name).path / _outcome(record).attempt

    def cancel(self, name: str) -> None:
        self._queue.cancel_workflow(self._record(name).workflow_id)

    def delete(self, name: str) -> None:
        helpers = self._queue.list_workflows(workflow_id_prefix=f"{name}-")
        self._queue.delete_workflows([name, *(each.workflow_id for each in helpers)])
        self.home.job(name).remove()

    def busy_workers(self) -> set[str]:
        return {each.executor_id or "" for each in self._queue.list_workflows(status="PENDING")}

    def workers(self) -> dict[str, int]:
        """Each one's heartbeats so far. A count, unlike a time, needs no clocks to agree."""
        with self._engine.connect() as database:
            return dict(database.execute(WORKERS.select()).tuples().all())

    def enrol(self, worker: str) -> None:
        self._change(WORKERS.insert().values(name=worker, beats=0))

    def beat(self, worker: str) -> bool:
        """Return whether it is still enrolled."""
        own = WORKERS.update().where(WORKERS.c.name == worker)
        return self._change(own.values(beats=WORKERS.c.beats + 1))

    def dismiss(self, workers: Sequence[str]) -> None:
        self._change(WORKERS.delete().where(WORKERS.c.name.in_(workers)))

    def _change(self, statement: sql.Executable) -> bool:
        with self._engine.begin() as database:
            return bool(database.execute(statement).rowcount)

    def _check_identity(self) -> None:
        """A folder and a database belong together. With another's, jobs would have no files."""
        mark = self.home.path / "store.txt"
        with self._engine.begin() as database:
            if database.dialect.name == "sqlite":  # Readers then never wait for a writer.
                database.exec_driver_sql("PRAGMA journal_mode=WAL")
            _tables.create_all(database)
            saved = database.execute(IDENTITY.select()).first()
            if saved and saved.format > FORMAT:
                raise InputError(
                    f"The job store is of format {saved.format}, and this Topwork reads up to "
                    f"format {FORMAT}. Upgrade Topwork."
                )
            own = mark.read_text() if mark.exists() else None
            if not saved and not any(self.home.jobs.iterdir()):
                write_text(mark, own := secrets.token_hex(16))
                database.execute(IDENTITY.insert().values(format=FORMAT, home=own))
            elif not saved or saved.home != own:
                raise InputError(
                    f"{self.home.path} and this database are not of the same job store. Give the "
                    "--home and --database-url that were used together, or a new one of each."
                )

    def _has_files(self, name: str) -> bool:
        return self.home.job(name).order_file.is_file()

    def _record(self, name: str) -> WorkflowStatus:
        is_known = ID.fullmatch(name) and self._has_files(name)
        if not (records := is_known and self._queue.list_workflows(workflow_ids=[name])):
            raise HTTPError(404, "There is no such job.")
        return records[0]

    def _job(self, record: WorkflowStatus) -> Job:
        folder, status = self.home.job(record.workflow_id), _status(record)
        order, outcome = folder.order(), _outcome(record)
        return Job(
            id=record.workflow_id,
            kind=order.kind,
            status=status,
            data=order.files["data"],
            options=order.options,
            model=order.model,
            created=datetime.fromtimestamp((record.created_at or 0) / 1000, UTC),
            started=_time(record.dequeued_at),
            ended=_time(record.completed_at),
            progress=folder.progress() if status == "running" else None,
            error=outcome.error,
            summary=outcome.summary,
        )


def _address(given: str | None, home: Path) -> sql.URL:
    if not given:
        return sql.URL.create("sqlite", database=str(home / "jobs.sqlite"))
    with suppress(ValueError):
        if given.startswith(("postgresql://", "postgres://")):
            return sql.make_url(given).set(drivername="postgresql+psycopg")
    raise InputError("--database-url must be of the form postgresql://USER@HOST:PORT/NAME.")


def _outcome(record: WorkflowStatus) -> Outcome:
    if record.status not in STATES:
        cause = first_line(record.error) if record.error else "its workers kept dying"
        return Outcome(error=f"The job could not be run ({cause}).")
    return Outcome.model_validate(record.output or {})


def _status(record: WorkflowStatus) -> Status:
    return "failed" if _outcome(record).error else STATES[record.status]


def _time(milliseconds: int | None) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, UTC) if milliseconds else None
