import base64
import io
import json
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import topwork
from tests import samples
from tests.service.server.harness import (
    ENDLESS,
    HOUSES,
    QUICK,
    TOKEN,
    Service,
    running,
    until,
)
from topwork.finetune.data.images import IMAGE
from topwork.service.cli import main
from topwork.service.server import api, pages
from topwork.service.server.auth import Token

HOUSE = {"area": 100, "town": "Bath", "sold": "2024-03-01"}


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_text_backbone):
    folder = tmp_path_factory.mktemp("given")
    options = {"method": "probe", "backbone": tiny_text_backbone, "device": "cpu", "quiet": True}
    topwork.fit(samples.texts(), out=folder / "topics", **options)
    topwork.fit(samples.pictures(), method="linear", out=folder / "discs", quiet=True)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    given = ["--model", models / "topics", "--model", models / "discs", "--precision", "fp32"]
    limits = ["--queue-length", "2", "--upload-gib", "0.001"]
    with Service(tmp_path_factory.mktemp("home"), *given, *limits) as service:
        yield service
    assert service.process.returncode == 0
    assert TOKEN not in service.output
    assert [line for line in service.output.splitlines() if "Traceback" in line] == []


@pytest.fixture(scope="module")
def trained(server):
    return server.finish(QUICK, headers={"Idempotency-Key": "first"})


def predicted(server, model, rows, **options):
    response = server.http.post(f"/v1/models/{model}/predict", json={"rows": rows, **options})
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_a_downloaded_model_gives_the_online_and_the_batch_answers(server, trained, tmp_path):
    archive = server.http.get(f"/v1/jobs/{trained}/model").content
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    expected = topwork.load(tmp_path / "linear").predict(samples.houses()).tolist()

    rows = json.loads(json.dumps(samples.houses().to_pylist(), default=str))
    online = [each["prediction"] for each in predicted(server, trained, rows)]
    assert online == pytest.approx(expected)
    batch = server.finish({"format": "parquet"}, kind="predict", model=trained)
    table = pq.read_table(io.BytesIO(server.http.get(f"/v1/jobs/{batch}/predictions").content))
    assert table["prediction"].to_pylist() == pytest.approx(expected)


def test_a_run_can_be_read_in_every_form(server, trained):
    verdict = server.job(trained)["summary"][0]
    for part in "log", "results", "report?format=md":
        assert verdict[:14] in server.http.get(f"/v1/jobs/{trained}/{part}").text
    report = server.http.get(f"/v1/jobs/{trained}/report")
    assert "sandbox" in report.headers["content-security-policy"]
    assert server.http.get(f"/v1/jobs/{trained}/predictions").content.startswith(b"PAR1")
    assert "It has: linear" in refusal(server.http.get(f"/v1/jobs/{trained}/model?method=.."), 404)
    assert server.http.get(f"/v1/models/{trained}").json()["inputs"]["town"] == "category"


def test_a_repeated_key_gives_the_same_job_or_a_refusal(server, trained):
    key = {"Idempotency-Key": "first"}
    again = server.submit(QUICK, headers=key).json()
    assert (again["id"], again["status"]) == (trained, "succeeded")
    assert "different job" in refusal(server.submit(QUICK | {"seed": 1}, headers=key), 409)
    assert "different job" in refusal(server.submit(QUICK, (HOUSES[0], b"a,b"), headers=key), 409)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epochs": 0, "lable": "x"}, 'cannot be 0.*Did you mean "label"'),
        ({"method": "linaer"}, 'Did you mean "linear"'),
        ({"backbone": "/etc"}, "does not allow"),
        ({"backbone": "facebook/dinov2-small,someone/else"}, 'does not allow "someone/else"'),
        ({"image_backbone": "facebook/dinov2-small@old"}, "does not allow"),
        ({"tokenizer": "cl100k_base"}, "does not allow"),
        ({"device": "cpu"}, "worker chooses"),
        ({"track": "wandb"}, "no tracker"),
        ({"metric": "nope"}, "--metric cannot"),
        ({"search": ["backbone=x"]}, "--search cannot"),
        ({"kind": ["x=y"], "bounds": "x", "group_pattern": "("}, "--kind.*--bounds.*--group-p"),
        *(({path: "/etc/hosts"}, "no option") for path in ("out", "config", "test", "against")),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(server, options, cause):
    assert re.search(cause, refusal(server.submit(QUICK | options), 422))
    assert not list((server.home / "incoming").iterdir())


def test_a_job_is_cancelled_retried_killed_and_deleted(server):
    name = server.accept(ENDLESS)
    server.training(name)
    waiting = [server.accept(), server.accept()]
    assert "2 jobs are waiting" in refusal(server.submit(), 429)
    assert 'topwork_jobs{status="queued"} 2' in server.http.get("/metrics").text
    assert "Cancel it first" in refusal(server.http.delete(f"/v1/jobs/{name}"), 409)
    for each in *waiting, name:
        assert server.http.post(f"/v1/jobs/{each}/cancel").json()["status"] == "cancelled"
    until(lambda: not running(server.home, "child"), 5)

    second = server.http.post(f"/v1/jobs/{name}/retry").json()["id"]
    until(lambda: running(server.home, "child"))[0].kill()
    assert "SIGKILL" in server.ended(second)["error"]

    assert server.http.delete(f"/v1/jobs/{name}").status_code == 204
    assert not (server.home / "jobs" / name).exists()
    assert name not in server.http.get("/v1/jobs").text


def test_an_upload_cannot_name_files_outside_itself(server, tmp_path):
    picture = samples.write_folders(tmp_path, samples.pictures(1)) / "red"
    (path,) = picture.iterdir()
    cells = pa.array([{"file": bytes(path)}, {"bytes": path.read_bytes()}], IMAGE)
    pq.write_table(pa.table({"image": cells}), file := io.BytesIO())
    data = "../../*#x.parquet", file.getvalue()
    name = server.finish({"format": "jsonl"}, data, "predict", model="discs")
    assert server.job(name)["data"] == "__x.parquet"
    lines = server.http.get(f"/v1/jobs/{name}/predictions").text.splitlines()
    outside, own = map(json.loads, lines)
    assert (outside["error"], own["prediction"]) == ("its path leads outside the upload", "red")

    by_path = server.http.post("/v1/models/discs/predict", json={"rows": [{"image": str(path)}]})
    assert "base64" in refusal(by_path, 422)
    rows = [{"image": base64.b64encode(each).decode()} for each in (path.read_bytes(), b"not one")]
    good, bad = predicted(server, "discs", rows)
    assert (good["prediction"], bad["prediction"]) == ("red", None)


def test_concurrent_clients_each_get_their_own_answers(server, models):
    texts = samples.texts(20, seed=3)["text"].to_pylist()
    model = topwork.load(models / "topics", precision="fp32")

    def ask(row):
        return predicted(server, "default", [{"text": texts[row]}], probabilities=row % 2 == 0)[0]

    with ThreadPoolExecutor(30) as pool:
        answers = list(pool.map(ask, range(len(texts))))
    alone = [model.predict_proba([text]).max() for text in texts]
    assert [each["confidence"] for each in answers] == pytest.approx(alone, abs=1e-4)
    assert ["p_money" in each for each in answers] == [row % 2 == 0 for row in range(len(texts))]


def test_requests_past_a_limit_are_refused(server, trained):
    path = f"/v1/models/{trained}/predict"
    assert "1000" in refusal(server.http.post(path, json={"rows": [HOUSE] * 1001}), 422)
    assert '"sold"' in refusal(
        server.http.post(path, json={"rows": [{"AREA": 1, "town": ""}]}), 422
    )
    assert "limit" in refusal(server.submit(QUICK, ("big.csv", b"a" * 2**21)), 413)
    pieces = (b" " * 2**20 for _ in range(33))  # With no length stated.
    assert "32 MiB" in refusal(server.http.post(path, content=pieces), 413)


def test_every_route_but_health_and_sign_in_needs_the_token(server, trained):
    routes = [
        (method, re.sub(r"\{\w+\}", trained, route.path))
        for route in (*api.router.routes, *pages.router.routes)
        for method in route.methods
    ]
    with httpx.Client(base_url=server.url) as stranger:
        for headers in (
            {},
            {"Authorization": "Bearer no"},
            {"Cookie": f"{Token(TOKEN).cookie}=9999999999.0"},
        ):
            admitted = {
                path
                for method, path in [*routes, ("GET", "/openapi.json")]
                if stranger.request(method, path, headers=headers).status_code != 401
            }
            assert admitted == {"/healthz", "/sign-in"}


def test_a_cookie_serves_only_the_servers_own_page(server, trained):
    with httpx.Client(base_url=server.url) as browser:
        assert browser.post("/sign-in", data={"token": "wrong"}).status_code == 401
        cookie = browser.post("/sign-in", data={"token": TOKEN}).headers["set-cookie"]
        assert "HttpOnly" in cookie
        assert TOKEN not in cookie
        statuses = [
            browser.post(f"/v1/jobs/{trained}/cancel", headers=headers).status_code
            for headers in (
                {},
                {"Origin": "http://127.0.0.1:1"},
                {"Origin": server.url, "Sec-Fetch-Site": "same-site"},
                {"Origin": server.url},
            )
        ]
    assert statuses == [403, 403, 403, 200]


def test_the_command_line_client(server, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOPWORK_URL", server.url)
    monkeypatch.setenv("TOPWORK_TOKEN", TOKEN)
    (data := tmp_path / HOUSES[0]).write_bytes(HOUSES[1])
    with pytest.raises(SystemExit, match="1"):
        main(["jobs", "submit", str(data), "--label", "prise", "--method", "linear", "--follow"])
    assert 'Did you mean "price"' in capsys.readouterr().err
    assert main(["jobs", "list"]) == main(["jobs", "show", trained]) == 0
    assert capsys.readouterr().out.count(f"{trained}  ") == 2
    download = ["jobs", "download", trained, "report", "--out", str(tmp_path / "report.md")]
    assert (main(download), main(download)) == (0, 2)
    assert (tmp_path / "report.md").read_text().startswith("#")
    assert main(["jobs", "download", trained, "predictions", "--out", str(tmp_path / "a.csv")]) == 2
    assert main(["jobs", "cancel", "0" * 16]) == 2
    monkeypatch.setenv("TOPWORK_TOKEN", "another")
    assert main(["jobs", "list"]) == 2


def test_schemathesis_finds_no_server_error(server, tmp_path):
    """Last, since it may delete the jobs that it finds. Some of its requests name a real one."""
    name = server.http.get("/v1/jobs").json()[-1]["id"]
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.model" = "{name}"\n')
    command = [
        *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"),
        *(f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {TOKEN}"),
        *("--checks", "not_a_server_error,response_schema_conformance"),
        *("--seed", "0", "--max-examples", "15", "--phases", "coverage,fuzzing"),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
