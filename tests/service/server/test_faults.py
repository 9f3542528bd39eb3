"""Servers, workers and jobs that die. TOPWORK_KILLS=20 gives the long form."""

import os
import random
import re
import signal
import sqlite3
import time
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

import topwork
from tests import samples
from tests.service.server import harness
from tests.service.server.harness import ENDED, Service, as_csv, running, until
from topwork.service.server.settings import Site
from topwork.service.server.store import Store

KILLS = int(os.environ.get("TOPWORK_KILLS", 3))
BRIEF = {"label": "price", "method": "mlp", "epochs": 150}


@pytest.fixture(scope="module")
def new_database():
    with harness.postgresql() as make:
        yield make


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_every_job_ends_once_whatever_is_killed(database, request, tmp_path):
    options = ["--takeover-seconds", "4"]
    if database == "postgresql":
        options += ["--database-url", request.getfixturevalue("new_database")("kills")]
    rng, jobs, ends = random.Random(database), [], {}

    def all_have_ended():
        for job in server.http.get("/v1/jobs").json():
            if job["id"] in ends or job["status"] in ENDED:
                assert ends.setdefault(job["id"], job) == job
        return len(ends) == len(jobs)

    with Service(tmp_path, *options) as server:
        victims = [
            name for _ in range(KILLS) for name in rng.sample(["serve", "worker", "child"], 3)
        ]
        for victim in victims[:KILLS]:
            if all_have_ended() or rng.random() < 0.3:
                jobs.append(server.accept(BRIEF))
            until(lambda: running(tmp_path, "child") or all_have_ended())
            time.sleep(rng.uniform(0, 6))
            if victim == "serve":
                server.process.kill()
                server.process.wait()
                server.start().ready()
            for process in running(tmp_path, victim):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        jobs.append(server.accept())
        until(all_have_ended, 300)

    failed = [job["error"] for job in ends.values() if job["status"] != "succeeded"]
    assert len(failed) <= victims[:KILLS].count("child")
    assert all("SIGKILL" in error for error in failed)
    logged = [event["job"] for event in server.events("job ended")]
    assert len(logged) == len(set(logged)) > 0
    assert running(tmp_path, "worker") == running(tmp_path, "child") == []


@pytest.fixture(scope="module")
def fleet(new_database, tmp_path_factory, tiny_text_backbone):
    """A server with no worker of its own, and two workers."""
    home, model = tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("given") / "topics"
    topwork.fit(samples.texts(), method="probe", backbone=tiny_text_backbone, out=model, quiet=True)
    options = ["--database-url", new_database("fleet"), "--takeover-seconds", "4"]
    workers = [Service(home, *options, command="worker") for _ in range(2)]
    server = Service(home, *options, "--no-worker", "--model", model)
    with ExitStack() as stack:
        for service in [each.start() for each in (server, *workers)]:
            stack.push(service.ready())
        yield server, workers, model


def test_two_workers_share_a_batch_job_and_give_the_output_of_one(fleet, tmp_path):
    server, _, model = fleet
    (data := tmp_path / "many.csv").write_bytes(as_csv(samples.texts(20_000, seed=1)))
    name = server.finish({}, (data.name, data.read_bytes()), "predict", model="topics")
    shares = re.findall(r"took (\d+) shard", server.http.get(f"/v1/jobs/{name}/log").text)
    assert 0 < int(shares[0]) < 60_000 / 2_048
    topwork.predict(topwork.load(model, device="cpu"), data, out=tmp_path / "alone.csv", quiet=True)
    shared = server.http.get(f"/v1/jobs/{name}/predictions").content
    assert shared == (tmp_path / "alone.csv").read_bytes()


def test_a_silent_workers_job_is_taken_over_and_its_return_spoils_nothing(fleet):
    server, workers, _ = fleet
    name = server.accept({"label": "price", "methods": "linear,mlp", "epochs": 400}, kind="compare")
    server.training(name)
    (child,) = running(server.home, "child")
    frozen = [child, child.parent()]
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    try:
        job = server.ended(name)
        results = server.http.get(f"/v1/jobs/{name}/results").content
    finally:
        for process in frozen:
            process.send_signal(signal.SIGCONT)
    until(lambda: any(worker.events("worker restarted") for worker in workers))
    assert job["status"] == "succeeded"
    assert "linear: kept from the earlier try" in server.http.get(f"/v1/jobs/{name}/log").text
    assert server.job(name) == job
    assert server.http.get(f"/v1/jobs/{name}/results").content == results
    assert running(server.home, "child") == []


def test_a_folder_is_refused_with_another_database(fleet, new_database, tmp_path):
    server, *_ = fleet
    (server.home / "jobs" / ("0" * 16)).mkdir()
    Store(Site(tmp_path / "first", other := new_database("other"))).open()
    with pytest.raises(topwork.InputError, match="not of the same job store"):
        Store(Site(server.home, other)).open()


def test_a_newer_store_is_refused(tmp_path):
    Store(Site(tmp_path)).open()
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
        database.execute("UPDATE topwork_store SET format = 2")
    with pytest.raises(topwork.InputError, match=r"format 2.*Upgrade"):
        Store(Site(tmp_path)).open()
