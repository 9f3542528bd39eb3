import shutil

import datasets
import pyarrow as pa
import pyarrow.csv
import pytest

import topwork
from tests import samples
from topwork.finetune.core import hub, sandbox
from topwork.finetune.data.readers import sources


@pytest.fixture
def inside(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "_folders", [])
    (folder := tmp_path / "upload").mkdir()
    sandbox.enter(folder)
    return folder


@pytest.mark.parametrize("start", ["{}/outside", "../outside"])
def test_a_table_of_paths_that_lead_outside_finds_no_images(inside, tmp_path, start):
    files = sorted(samples.write_folders(tmp_path / "outside", samples.pictures()).glob("*/*"))
    paths = [f"{start.format(tmp_path)}/{file.parent.name}/{file.name}" for file in files]
    table = pa.table({"image": paths, "label": [file.parent.name for file in files]})
    pyarrow.csv.write_csv(table, inside / "paths.csv")
    with pytest.raises(topwork.InputError):
        topwork.plan(inside / "paths.csv", quiet=True)
    sandbox.enter(tmp_path)
    assert topwork.plan(inside / "paths.csv", quiet=True).data.columns["image"] == "image"


def test_a_saved_data_set_is_refused(inside, tmp_path):
    datasets.Dataset(samples.texts()).save_to_disk(tmp_path / "saved")
    with pytest.raises(topwork.InputError, match="cannot be uploaded"):
        sources.read(shutil.make_archive(inside / "saved", "zip", tmp_path / "saved"))


def test_a_backbone_must_be_in_safetensors(inside, tmp_path):
    for name in "config.json", "pytorch_model.bin":
        (tmp_path / name).write_text("{}")
    with pytest.raises(topwork.InputError, match="safetensors"):
        hub.fetch(str(tmp_path), weights=True)
