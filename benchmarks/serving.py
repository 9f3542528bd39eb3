"""Online prediction on loopback: against a plain route, over a long time, and beside a job."""

import argparse
import asyncio
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np

from benchmarks import measure
from topwork.finetune.data.readers import sources

CLIENTS, ROUNDS = 32, 3
TOKEN, ROUTE = "benchmark", "/v1/models/default/predict"
PEER_ROUTES = ("/in-threads", "/one-at-a-time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model on MiniLM")
    parser.add_argument("table", type=Path, help="with a text and a label column")
    contests = {"speed": _speed, "memory": _memory, "beside": _beside_a_job}
    parser.add_argument("--only", nargs="+", choices=contests, default=list(contests))
    arguments = parser.parse_args()
    texts = sources.read(arguments.table).table["text"].to_pylist()
    with serving(f"--model={arguments.model}") as client:
        for name in arguments.only:
            contests[name](client, texts, arguments.table)


@contextmanager
def serving(*options: str) -> Iterator[httpx.Client]:
    with (
        tempfile.TemporaryDirectory() as home,
        _running(
            lambda port: ["topwork", "serve", "--home", home, "--port", port, *options]
        ) as port,
    ):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        yield httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=None)


def _speed(client: httpx.Client, texts: list[str], table: Path) -> None:
    precision = measure.peer_precision("cpu")
    with _running(lambda port: ["benchmarks.peers.server", port, precision]) as peer:
        contestants = [(client.base_url.port, ROUTE, 2_000), *((peer, r, 320) for r in PEER_ROUTES)]
        rounds = [[_load(*each, texts) for each in contestants] for _ in range(1 + ROUNDS)]
    (ours, delay), *peers = np.median(rounds[1:], axis=0)
    for route, (speed, their_delay) in zip(PEER_ROUTES, peers, strict=True):
        print(f"plain, {route[1:]}: {speed:,.0f} requests/s, 99% within {their_delay:.0f} ms")
    ratio = ours / max(speed for speed, _ in peers)
    print(f"Topwork: {ours:,.0f} requests/s ({ratio:.2f} times), 99% within {delay:.0f} ms")


def _memory(client: httpx.Client, texts: list[str], table: Path) -> None:
    for done in range(10_000, 100_001, 10_000):
        _load(client.base_url.port, ROUTE, 10_000, texts)
        held = re.search(r"^process_resident_memory_bytes (.+)", client.get("/metrics").text, re.M)
        print(f"after {done:,} requests: {float(held[1]) / 2**20:,.0f} MiB", flush=True)


def _beside_a_job(client: httpx.Client, texts: list[str], table: Path) -> None:
    fields = {"kind": "fit", "options": json.dumps({"method": "full", "epochs": 50})}
    job = client.post("/v1/jobs", data=fields, files={"data": (table.name, table.read_bytes())})
    path = f"/v1/jobs/{job.json()['id']}"
    while "epoch" not in str(client.get(path).json()["progress"]):
        time.sleep(0.5)
    for name, route in ("health", "/healthz"), ("job status", path):
        delays = [time.sleep(0.02) or client.get(route).elapsed.total_seconds() for _ in range(300)]
        print(f"{name} while a job trains: {1000 * max(delays):.0f} ms at worst")
    client.post(f"{path}/cancel")


def _load(port: int, route: str, count: int, texts: list[str]) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in ms. Bare sockets cost the cores least."""
    bodies = (json.dumps({"rows": [{"text": text}]}) for text in itertools.cycle(texts))
    coming, delays = itertools.islice(bodies, count), []
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in coming:
            sent = time.perf_counter()
            kind = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
            writer.write(f"{head}{kind}\r\n{body}".encode())
            answer = await reader.readuntil(b"\r\n\r\n")
            assert answer.startswith(b"HTTP/1.1 200"), answer
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", answer)[1]))
            delays.append(time.perf_counter() - sent)
        writer.close()

    async def crowd() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    started = time.perf_counter()
    asyncio.run(crowd())
    return count / (time.perf_counter() - started), 1000 * np.percentile(delays, 99)


@contextmanager
def _running(command_for: Callable[[str], list[str]]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, environment = [sys.executable, "-m", *command_for(str(port))], {"TOPWORK_TOKEN": TOKEN}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/healthz")
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
