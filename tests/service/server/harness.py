"""Real servers, workers and databases, on loopback."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pyarrow.csv

from tests import samples

TOKEN = "a-token-for-the-tests-alone"
ENDED = ("succeeded", "failed", "cancelled")
QUICK = {"label": "price", "method": "linear"}
ENDLESS = {"label": "price", "method": "mlp", "epochs": 10**6}


def as_csv(table):
    pyarrow.csv.write_csv(table, file := io.BytesIO())
    return file.getvalue()


HOUSES = "houses.csv", as_csv(samples.houses())


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never came"
        time.sleep(0.1)
    return found


class Service:
    """A `topwork serve` or a `topwork worker`."""

    def __init__(self, home, *options, command="serve", token=TOKEN, **environment):
        self.home, self.command = Path(home), command
        self._environment = environment | {"TOPWORK_TOKEN": token}
        self._arguments = [command, "--home", home, "--device", "cpu", *options]
        self._arguments += ["--port", "0"] * (command == "serve")
        self._output, self.process = tempfile.NamedTemporaryFile("ab"), None  # noqa: SIM115

    def start(self):
        self._starts = self.output.count("Topwork is at")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "topwork", *map(str, self._arguments)],
            stdout=self._output,
            stderr=self._output,
            env=os.environ | self._environment,
        )
        return self

    def ready(self):
        def has_started():
            assert self.process.poll() is None, self.output
            if self.command == "worker":
                return self.events("worker ready")
            return re.findall(r"Topwork is at (\S+),", self.output)[self._starts :]

        found = until(has_started)
        if self.command == "serve":
            self.url, headers = found[0], {"Authorization": f"Bearer {TOKEN}"}
            self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120)
        return self

    def __enter__(self):
        return self.start().ready()

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def events(self, name):
        lines = (json.loads(line) for line in self.output.splitlines() if line.endswith("}"))
        return [line for line in lines if line["event"] == name]

    def submit(self, options=QUICK, data=HOUSES, kind="fit", headers=None, **fields):
        fields |= {"kind": kind, "options": json.dumps(options)}
        return self.http.post("/v1/jobs", data=fields, files={"data": data}, headers=headers)

    def accept(self, *arguments, **options):
        response = self.submit(*arguments, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, name):
        return self.http.get(f"/v1/jobs/{name}").json()

    def ended(self, name):
        until(lambda: self.job(name)["status"] in ENDED, 240)
        return self.job(name)

    def finish(self, *arguments, **options):
        job = self.ended(self.accept(*arguments, **options))
        assert job["status"] == "succeeded", job["error"]
        return job["id"]

    def training(self, name):
        until(lambda: "epoch" in str(self.job(name)["progress"]))


def running(home, module):
    """The processes of "worker" or "child" that work on this home folder."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            found += [process] * (f"server.{module} " in command and str(home) in command)
    return found


@contextmanager
def postgresql():
    """Yield a function that makes a new database and gives its address."""
    found = [
        *Path("/usr/lib/postgresql").glob("*/bin/initdb"),
        *filter(None, [shutil.which("initdb")]),
    ]
    samples.require(found, "PostgreSQL is not installed")
    programs, user = Path(found[0]).parent, "postgres" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def run(program, *arguments):
        command = [programs / program, *arguments]
        subprocess.run(command, user=user, cwd=data, check=True, stdout=subprocess.DEVNULL)

    def new_database(name):
        run("createdb", "-h", "127.0.0.1", "-p", port, "-U", "tester", name)
        return f"postgresql://tester@127.0.0.1:{port}/{name}"

    with tempfile.TemporaryDirectory() as data:
        if user:  # It refuses to run as root.
            shutil.chown(data, user)
        run("initdb", "--no-sync", "--auth=trust", "-U", "tester", "-E", "UTF8", data)
        run("pg_ctl", "-D", data, "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "-l", "log", "start")
        try:
            yield new_database
        finally:
            run("pg_ctl", "-D", data, "-m", "immediate", "stop")
