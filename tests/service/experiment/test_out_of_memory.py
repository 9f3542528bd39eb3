import pytest

from tests import samples
from topwork.baselines import knn
from topwork.finetune.data.readers import sources
from topwork.service import cli

ERRORS = [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: 9 bytes")]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_a_method_that_runs_out_says_what_to_change(train, monkeypatch, error):
    monkeypatch.setattr(knn.Neighbours, "nearest", raising(error))
    failed = train(samples.texts(), methods="linear,knn").results.failed["knn"]
    assert failed.out_of_memory
    assert "ran out of memory. Use fewer rows" in failed.error


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_a_command_that_runs_out_says_what_to_change(monkeypatch, capsys, tmp_path, error):
    monkeypatch.setattr(sources, "read", raising(error))
    assert cli.main(["compare", str(tmp_path / "rows.csv"), "--out", str(tmp_path / "run")]) == 1
    assert "Ran out of memory. Use fewer rows" in capsys.readouterr().err
