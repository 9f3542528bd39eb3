import os
import re
import shutil
from pathlib import Path

import pyarrow.csv
import pytest
from playwright.sync_api import expect

from tests import samples
from tests.service.server.harness import Service, as_csv
from topwork.finetune.core.catalogue import CATALOGUE

ODD = "<img src=x onerror=alert(1)>"
LONG = 120_000


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_text_backbone):
    """The page names no backbone, so the Hub's cache has tiny ones by the catalogue's names."""
    cache, revision = tmp_path_factory.mktemp("hub"), "0" * 40
    vision = samples.random_vision_backbone(tmp_path_factory.mktemp("vision"))
    for entry in CATALOGUE:
        model = cache / f"models--{entry.name.replace('/', '--')}"
        tiny = vision if entry.use == "images" else tiny_text_backbone
        shutil.copytree(tiny, model / "snapshots" / revision)
        (model / "refs").mkdir()
        (model / "refs/main").write_text(revision)
    offline = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    with Service(tmp_path_factory.mktemp("home"), token="", **offline) as service:
        yield service


@pytest.fixture
def page(browser, server):
    """Signed in by the link that the server printed. It may fetch nothing from elsewhere."""
    page, troubles = browser.new_page(viewport={"width": 1100, "height": 760}), []
    page.on("pageerror", troubles.append)
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else 1 / 0)
    page.on("console", lambda said: "Content Security" in said.text and troubles.append(said.text))
    page.on("request", lambda sent: sent.url.startswith(server.url) or troubles.append(sent.url))
    link, token = re.search(r"Sign in: (\S+#(\S+))", server.output).groups()
    page.goto(link)
    page.wait_for_url(f"{server.url}/")
    yield page
    assert troubles == []
    assert server.output.count(token) == 2


def press(page, name):
    """From the keyboard."""
    if folder := os.environ.get("TOPWORK_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{len(os.listdir(folder)):02}.png"), full_page=True)  # noqa: PTH208
    for _ in range(40):
        if page.evaluate("document.activeElement.textContent") == name:
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {name}")


def upload(page, label, name, contents, button):
    page.get_by_label(label).set_input_files({"name": name, "mimeType": "", "buffer": contents})
    with page.expect_navigation():
        press(page, button)


def test_from_an_upload_to_a_report_a_prediction_and_a_download(page):
    table = samples.texts(labels=["garden", ODD, "travel"]).rename_columns(['text (")', "topic"])
    upload(page, "Labelled data", "topics.csv", as_csv(table), "Upload and preview")
    expect(page.get_by_role("cell", name=table[0][0].as_py())).to_be_visible()
    page.get_by_label("Column to predict").select_option("topic")
    press(page, "Start training")
    expect(page.get_by_role("status")).to_contain_text(":", timeout=LONG)
    expect(page.get_by_role("link", name="Read the report")).to_be_visible(timeout=LONG)

    with page.expect_navigation():
        press(page, "Read the report")
    expect(page.locator(".answers h2")).to_have_count(4)
    page.go_back()
    page.get_by_label("text").fill("a loan from the bank to pay my tax")
    press(page, "Predict")
    expect(page.locator(".answer .headline")).to_have_text(ODD, timeout=LONG)

    upload(
        page,
        "New data",
        "new.csv",
        b'"text ("")"\nrose seed lawn\nferry hotel\n',
        "Upload and label",
    )
    expect(page.get_by_role("link", name="Download the predictions")).to_be_visible(timeout=LONG)
    with page.expect_download() as download:
        press(page, "Download the predictions")
    labelled = pyarrow.csv.read_csv(download.value.path())
    assert labelled["prediction"].to_pylist() == ["garden", "travel"]
    with page.expect_navigation():
        press(page, "Delete this job")
    expect(page.get_by_role("link", name=re.compile("csv"))).to_have_text(["topics.csv"])
    with page.expect_navigation():
        press(page, "Sign out")
    assert page.request.get(page.url.replace("sign-in", "v1/jobs")).status == 401


def test_a_zip_of_images_is_previewed_started_and_cancelled(page, tmp_path):
    folder = samples.write_folders(tmp_path / "discs", samples.pictures())
    archive = Path(shutil.make_archive(folder, "zip", folder))
    upload(page, "Labelled data", archive.name, archive.read_bytes(), "Upload and preview")
    expect(page.get_by_role("img")).to_have_count(8)
    press(page, "Start training")
    expect(page.locator(".status")).to_have_text("running", timeout=LONG)
    press(page, "Cancel")
    expect(page.locator(".status")).to_have_text("cancelled")


def test_a_file_that_cannot_be_read_is_explained(page):
    upload(page, "Labelled data", "broken.parquet", b"not Parquet", "Upload and preview")
    expect(page.get_by_role("alert")).to_contain_text("broken.parquet")
