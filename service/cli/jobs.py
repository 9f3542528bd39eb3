"""`topwork jobs`: a client of `topwork serve`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from topwork.finetune.core.errors import printable
from topwork.finetune.core.recipe import Recipe
from topwork.service.cli.serving import require_extra
from topwork.service.server.jobs import Job, PredictOptions
from topwork.service.server.settings import DEFAULT_PORT

if TYPE_CHECKING:
    from topwork.service.server.client import Client

app = App(
    name="jobs", sort_key=9, help="Submit and manage a server's jobs. Set TOPWORK_TOKEN first."
)


@Parameter(name="*")
@dataclass(frozen=True)
class Server:
    url: Annotated[str, Parameter(env_var="TOPWORK_URL")] = f"http://127.0.0.1:{DEFAULT_PORT}"
    """The server's address. Default: port 8000 of this machine."""

    def client(self) -> Client:
        require_extra("topwork jobs")
        from topwork.service.server.client import Client

        return Client(self.url)


HERE = Server()


@app.command
def submit(
    data: Path,
    /,
    *,
    method: str | None = None,
    test: Path | None = None,
    validation: Path | None = None,
    unlabelled: Path | None = None,
    key: str | None = None,
    follow: bool = False,
    server: Server = HERE,
    recipe: Annotated[Recipe | None, Parameter(name="*", group="Options")] = None,
) -> None:
    """Upload data to train on, and print the job's id.

    Args:
        data: A table, an archive or a folder.
        method: Train this method alone. Default: compare the usual ones.
        test: Rows to score on.
        validation: Rows to choose by.
        unlabelled: More rows for distil.
        key: Any text. A second submission with the same one makes no second job.
        follow: Show its log until it ends.
    """
    files = {"data": data, "test": test, "validation": validation, "unlabelled": unlabelled}
    options = recipe.model_dump(mode="json", exclude_unset=True) if recipe else {}
    options |= {"method": method} if method else {}
    given = {part: path for part, path in files.items() if path}
    job = server.client().submit("fit" if method else "compare", given, options, None, key)
    _announce(job, server, follow)


@app.command
def predict(
    model: str,
    data: Path,
    /,
    *,
    key: str | None = None,
    follow: bool = False,
    server: Server = HERE,
    options: Annotated[PredictOptions | None, Parameter(name="*", group="Options")] = None,
) -> None:
    """Upload data to label, and print the job's id.

    Args:
        model: The id of a finished job, or the name of a model that the server was given.
        data: A table, an archive or a folder.
        key: Any text. A second submission with the same one makes no second job.
        follow: Show its log until it ends.
    """
    given = options.model_dump(mode="json", exclude_unset=True) if options else {}
    _announce(server.client().submit("predict", {"data": data}, given, model, key), server, follow)


@app.command(name="list")
def list_(*, limit: int = 20, server: Server = HERE) -> None:
    """Show the newest jobs."""
    for job in server.client().jobs(limit):
        print(_line(job))


@app.command
def show(job: str, /, *, follow: bool = False, json: bool = False, server: Server = HERE) -> None:
    """Show a job's progress or its outcome.

    Args:
        follow: Show its log until it ends. The exit status is 1 unless it succeeds.
        json: Print JSON.
    """
    found = server.client().follow(job) if follow else server.client().job(job)
    if json:
        print(found.model_dump_json(indent=2))
    else:
        details = [] if follow else [*found.summary, *filter(None, [found.error])]
        print(_line(found), *map(printable, details), sep="\n")
    if follow and found.status != "succeeded":
        raise SystemExit(1)


@app.command
def download(
    job: str,
    what: Literal["report", "results", "predictions", "model", "log"],
    /,
    *,
    out: Path,
    method: str | None = None,
    overwrite: bool = False,
    server: Server = HERE,
) -> None:
    """Save a job's report, results.json, predictions, zipped model folder or log.

    Args:
        out: The file to write.
        method: Of a run, this method's model or test predictions. Default: the best one's.
        overwrite: Replace the file if it exists.
    """
    server.client().download(job, what, method, out, overwrite=overwrite)
    print(f"Wrote {out}.")


@app.command
def cancel(job: str, /, *, server: Server = HERE) -> None:
    """Stop a job that is queued or running."""
    print(_line(server.client().act_on(job, "cancel")))


@app.command
def retry(job: str, /, *, server: Server = HERE) -> None:
    """Go on with a failed or cancelled job as a new one, and print its id."""
    print(server.client().act_on(job, "retry").id)


@app.command
def delete(job: str, /, *, server: Server = HERE) -> None:
    """Remove a job that has ended, with its data and its models."""
    server.client().delete(job)
    print(f"Deleted {job}.")


def _announce(job: Job, server: Server, follow: bool) -> None:
    print(job.id, flush=True)
    if follow and server.client().follow(job.id).status != "succeeded":
        raise SystemExit(1)


def _line(job: Job) -> str:
    line = f"{job.id}  {job.created.astimezone():%Y-%m-%d %H:%M}  {job.kind:7}  {job.status:9}  "
    line += job.data
    if (progress := job.progress) and progress.stage:
        share = f" {progress.done / progress.total:.0%}" if progress.total else ""
        line += f"  ({progress.stage}{share})"
    return printable(line)
