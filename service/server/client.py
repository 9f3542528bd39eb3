"""The other end of the HTTP API, for `topwork jobs`."""

import codecs
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from topwork.finetune.core.atomic import check_free, drafted
from topwork.finetune.core.errors import InputError, first_line, printable
from topwork.service.server.jobs import ACTIVE, Job, Kind

SECONDS_BETWEEN_LOOKS = 1


class Client:
    def __init__(self, url: str) -> None:
        if not (token := os.environ.get("TOPWORK_TOKEN", "").strip()):
            raise InputError("Set TOPWORK_TOKEN to the token that the server printed or was given.")
        self._url, self._headers = url.rstrip("/"), {"Authorization": f"Bearer {token}".encode()}
        # A large upload is copied before it is answered.
        self._http = httpx.Client(timeout=httpx.Timeout(None, connect=10))

    def submit(
        self,
        kind: Kind,
        paths: Mapping[str, Path],
        options: Mapping[str, object],
        model: str | None,
        key: str | None,
    ) -> Job:
        self.jobs(1)  # A wrong token is found before the upload.
        fields = {"kind": kind, "options": json.dumps(options), "model": model or ""}
        headers = {"Idempotency-Key": key.encode()} if key else {}
        with ExitStack() as stack:
            files = {part: stack.enter_context(_opened(path)) for part, path in paths.items()}
            return Job(**self._json("POST", "", data=fields, files=files, headers=headers))

    def jobs(self, limit: int) -> list[Job]:
        return [Job(**job) for job in self._json("GET", "", params={"limit": limit})]

    def job(self, name: str) -> Job:
        return Job(**self._json("GET", f"/{name}"))

    def act_on(self, name: str, action: str) -> Job:
        return Job(**self._json("POST", f"/{name}/{action}"))

    def delete(self, name: str) -> None:
        with self._request("DELETE", f"/{name}"):
            pass

    def follow(self, name: str) -> Job:
        """Copy its log to standard error until it has ended."""
        start, decode = 0, codecs.getincrementaldecoder("utf-8")("replace").decode
        while True:
            job = self.job(name)
            with self._request("GET", f"/{name}/log", params={"start": start}) as response:
                start += len(more := response.read())
            print(printable(decode(more)), end="", file=sys.stderr, flush=True)
            if job.status not in ACTIVE:
                if job.status != "succeeded":
                    print(printable(job.error or "The job was cancelled."), file=sys.stderr)
                return job
            time.sleep(SECONDS_BETWEEN_LOOKS)

    def download(
        self, name: str, what: str, method: str | None, out: Path, *, overwrite: bool
    ) -> None:
        check_free(out, overwrite=overwrite)
        query = {"method": method, "format": "md" if out.suffix == ".md" else None}
        given = {option: value for option, value in query.items() if value}
        with self._request("GET", f"/{name}/{what}", params=given) as response:
            sent = Path(response.headers.get("content-disposition", "").rstrip('"')).suffix
            if sent and sent != out.suffix.lower():
                raise InputError(f"This is a {sent} file. Give an --out that ends in that.")
            out.parent.mkdir(parents=True, exist_ok=True)
            with drafted(out) as draft, draft.open("wb") as file:
                file.writelines(response.iter_bytes())

    def _json(self, verb: str, path: str, **parts: Any) -> Any:
        with self._request(verb, path, **parts) as response:
            return json.loads(response.read())

    @contextmanager
    def _request(self, verb: str, path: str, **parts: Any) -> Iterator[httpx.Response]:
        parts["headers"] = self._headers | parts.get("headers", {})
        try:
            with self._http.stream(verb, f"{self._url}/v1/jobs{quote(path)}", **parts) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.InvalidURL, httpx.UnsupportedProtocol:
            raise InputError(f"--url cannot be {self._url}. Give http://HOST:PORT.") from None
        except httpx.TransportError as error:
            raise OSError(
                f"{self._url} does not answer ({first_line(error)}). Check --url and the server."
            ) from None

    def _refusal(self, response: httpx.Response) -> Exception:
        try:
            cause = json.loads(response.read())["error"]
        except ValueError, KeyError, TypeError:
            cause = f"{self._url} answered {response.status_code} {response.reason_phrase}."
        if response.status_code == 401:
            cause = f"TOPWORK_TOKEN is not the token of {self._url}."
        return InputError(cause) if response.is_client_error else OSError(cause)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A folder is sent as a zip."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_dir():
            path = Path(shutil.make_archive(f"{scratch}/{path.resolve().name}", "zip", path))
        with path.open("rb") as file:
            yield path.name, file
