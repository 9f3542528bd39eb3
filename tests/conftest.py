import gc
import itertools
import os
import shutil

import pytest
from filelock import FileLock
from hypothesis import settings

import topwork
from tests import samples
from topwork.baselines import mlp, scratch
from topwork.finetune.core import hub
from topwork.finetune.tasks import ValidationScore
from topwork.service.evaluation import report_samples
from topwork.service.experiment import cross_validation
from topwork.service.experiment.cross_validation import MAX_ROWS_TO_FINE_TUNE
from topwork.service.run_folder import read_results

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

hub.cap_timeout()  # Some tests download through the libraries themselves.

ON_CPU = {"device": "cpu", "precision": "fp32", "quiet": True}
SLOWEST = ("server/test_", "test_devices", "test_every_", "test_resume", "test_export")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not any(name in item.location[0] for name in SLOWEST))


def pytest_sessionfinish():
    gc.unfreeze()  # nanobind reports frozen objects as leaks.


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """A run collects garbage after each method, and sweeping the libraries takes 0.3 s a time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_fine_tuned_folds():
    """Nearly every table here is small enough for them, and they treble a run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_validation, "MAX_ROWS_TO_FINE_TUNE", 0)
        yield


@pytest.fixture
def fine_tuned_folds(monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_ROWS_TO_FINE_TUNE", MAX_ROWS_TO_FINE_TUNE)


@pytest.fixture(scope="session")
def tiny_text_backbone(tmp_path_factory):
    return samples.random_text_backbone(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def short_minilm(tmp_path_factory):
    return samples.first_blocks(samples.MINILM, tmp_path_factory.mktemp("short") / "minilm")


@pytest.fixture(scope="session")
def short_dinov2(tmp_path_factory):
    return samples.first_blocks(samples.DINOV2, tmp_path_factory.mktemp("short") / "dinov2")


@pytest.fixture
def train(tmp_path, tiny_text_backbone, monkeypatch):
    """`compare` on the CPU into a new folder, with a tiny backbone unless another is named."""
    monkeypatch.setattr(report_samples, "ROWS_MAPPED", 24)  # t-SNE outlasts most training here.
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


@pytest.fixture
def brief_baselines(monkeypatch):
    """Beside a pretrained method they ignore `epochs`, and would take hundreds of steps."""
    for baseline in mlp, scratch:
        monkeypatch.setattr(baseline, "MIN_STEPS", 0)


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    """`compare` by the first xdist worker to ask for this name. Each gets a copy of the run."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def compare(name, data, **options):
        with FileLock(shared / f"{name}.lock"):
            if not (finished := shared / f"{name}-finished").exists():
                run = topwork.compare(data, out=own / f"{name}-training", **ON_CPU | options)
                run.folder.rename(finished)
        copy = shutil.copytree(finished, own / name)
        return topwork.Run(copy, read_results(copy))

    return compare


@pytest.fixture(scope="session")
def text_run(trained_once):
    """Every method, with a real backbone. Noisy labels leave fine-tuning work to do."""
    data = samples.noisy(samples.texts(), 0.3)
    return trained_once("text-run", data, backbone=samples.MINILM, epochs=3)


@pytest.fixture(scope="session")
def image_run(trained_once, short_dinov2):
    data = samples.noisy(samples.pictures(), 0.3)
    return trained_once("image-run", data, backbone=short_dinov2, epochs=2, validation_share=0.25)
