import numpy as np
import pyarrow as pa
import pytest
import torch

import topwork
from tests import samples
from topwork.finetune.core import hub
from topwork.finetune.models import graphs
from topwork.finetune.tasks.regression import Regression

NEW = samples.texts(40, seed=5)


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path_factory.mktemp("kept"))
        yield


def in_int8(run, method="probe"):
    return topwork.load(run.folder / "models" / method, precision="int8")


def test_int8_is_close_to_fp32_and_the_same_each_time(text_run, monkeypatch):
    exact, rough = text_run.load("probe").predict_proba(NEW), in_int8(text_run).predict_proba(NEW)
    assert 1e-5 < np.abs(exact - rough).mean() < 0.03
    monkeypatch.delattr(graphs, "trace")  # The graph was kept.
    np.testing.assert_array_equal(in_int8(text_run).predict_proba(NEW), rough)


def test_int8_is_refused_where_it_disagrees(text_run, monkeypatch, tmp_path):
    run = graphs.Session.__call__
    monkeypatch.setattr(graphs.Session, "__call__", lambda self, x: run(self, x).roll(1, 0))
    with pytest.raises(topwork.InputError, match=r"first 120 rows, .*% of its predictions agree"):
        topwork.predict(in_int8(text_run), NEW, out=tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


def test_a_quantity_may_move_by_a_small_part_of_its_interval():
    task = Regression("r2", ("price",), half_widths=((1.0,), (0.0,), (1.0,)))
    exact = torch.linspace(-1, 1, 50)[:, None]
    assert task.disagreement(exact, exact + 0.1) is None
    assert "by 20%" in task.disagreement(exact, exact + 0.2)


def test_pairs_that_are_read_together_run_in_int8(train):
    texts = NEW["text"].to_pylist()
    data = pa.table({"a": texts, "b": texts[::-1], "label": NEW["label"]})
    run = train(data, methods="top", epochs=1, input=["a", "b"])
    rough = in_int8(run, "top").predict_proba(data[:20])
    np.testing.assert_allclose(rough, run.load().predict_proba(data[:20]), atol=0.1)


def test_a_baseline_runs_as_it_is(text_run):
    expected = text_run.load("mlp").predict_proba(NEW)
    np.testing.assert_array_equal(in_int8(text_run, "mlp").predict_proba(NEW), expected)


def test_a_missing_extra_is_named(text_run, monkeypatch):
    monkeypatch.setattr(graphs, "find_spec", lambda name: None)
    with pytest.raises(topwork.InputError, match="needs the onnx extra"):
        in_int8(text_run)


def test_a_damaged_graph_is_made_again(train):
    run = train(samples.texts(), methods="probe")
    expected = in_int8(run).predict_proba(NEW)
    files = list(hub.assets("int8").glob("*.onnx"))
    assert files
    for kept in files:
        kept.write_bytes(kept.read_bytes()[:1000])
    np.testing.assert_array_equal(in_int8(run).predict_proba(NEW), expected)
