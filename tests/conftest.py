import gc
import itertools
import shutil

import pytest
from hypothesis import settings

import topwork
from tests import samples
from topwork.finetune.tasks import ValidationScore

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

ON_CPU = {"device": "cpu", "precision": "fp32", "quiet": True}


def pytest_sessionfinish():
    gc.unfreeze()  # The server's model cache freezes objects, which nanobind reports as leaks.


@pytest.fixture(scope="session")
def tiny_text_backbone(tmp_path_factory):
    return samples.random_text_backbone(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def train(tmp_path, tiny_text_backbone):
    """`compare` on the CPU into a new folder, with a tiny backbone unless another is named."""
    folders = (tmp_path / f"run-{number}" for number in range(100))

    def compare(data, **options):
        defaults = ON_CPU | {"backbone": tiny_text_backbone, "out": next(folders)}
        return topwork.compare(data, **defaults | options)

    return compare


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    samples.require(chromium := shutil.which("chromium"), "chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def keep_last_epoch(monkeypatch):
    """Otherwise the untouched epoch 0 may win, and nothing would be seen to move."""
    later = itertools.count()
    monkeypatch.setattr(ValidationScore, "rank", property(lambda _: (next(later), 0)))


@pytest.fixture(scope="session")
def text_run(tmp_path_factory):
    """Every method, with the default backbone. Noisy labels leave fine-tuning work to do."""
    data = samples.noisy(samples.texts(), 0.3)
    return topwork.compare(data, out=tmp_path_factory.mktemp("text") / "run", epochs=3, **ON_CPU)


@pytest.fixture(scope="session")
def image_run(tmp_path_factory):
    data = samples.noisy(samples.pictures(), 0.3)
    return topwork.compare(
        data,
        out=tmp_path_factory.mktemp("image") / "run",
        epochs=2,
        validation_share=0.25,
        **ON_CPU,
    )
