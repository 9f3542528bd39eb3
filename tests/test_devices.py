"""Two processes on gloo. They run in a network namespace, since torchrun listens everywhere."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import samples
from topwork.service.run_folder import read_results

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
TORCHRUN = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m"]
OPTIONS = {"device": "cpu", "precision": "fp32", "epochs": 2, "batch_size": 13}
"""The last batch has one row, which one of the processes must do without."""


@pytest.fixture
def start(tmp_path, request):
    def start(*arguments, **options):
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
        job = subprocess.Popen(
            [*ISOLATED, sys.executable, "-m", *arguments, *flags],
            cwd=tmp_path,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        request.addfinalizer(job.terminate)
        return job

    can_isolate = sys.platform == "linux" and not subprocess.call([*ISOLATED, "true"])
    samples.require(can_isolate, "a network namespace cannot be made here")
    pyarrow.csv.write_csv(samples.noisy(samples.texts(), 0.3), tmp_path / "texts.csv")
    return start


def finished(process):
    said, _ = process.communicate(timeout=300)
    assert process.returncode == 0, said
    return said


def assert_alike(shared, alone):
    for name, scored in alone.results.scored.items():
        other = read_results(shared).scored[name]
        curves = (
            [e.validation_loss, e.train_loss or 0] for each in (scored, other) for e in each.curve
        )
        ours, theirs = np.split(np.array(list(curves)), 2)
        np.testing.assert_allclose(ours, theirs, rtol=2e-3)
        assert other.test["accuracy"] == scored.test["accuracy"]


def test_torchrun_gives_what_one_process_gives(start, train, tmp_path, tiny_text_backbone):
    options = OPTIONS | {
        "methods": "linear,mlp,probe,top,full,distil",
        "backbone": tiny_text_backbone,
    }
    job = start(*TORCHRUN, "topwork", "compare", "texts.csv", out="shared", **options)
    alone = train(tmp_path / "texts.csv", **options)
    assert finished(job).count("Report:") == 1
    assert len(alone.results.scored) == 6
    assert_alike(tmp_path / "shared", alone)


def test_the_gradients_of_uneven_batches_and_the_outputs_match(start, tmp_path):
    (tmp_path / "tests").symlink_to(Path(__file__).parent)
    finished(start("tests.shared_gradients", samples.random_vision_backbone(tmp_path / "vit")))


def test_predictions_are_shared_out_and_each_row_counts_once(start, train, tmp_path):
    run = train(tmp_path / "texts.csv", methods="probe")
    pyarrow.csv.write_csv(new := samples.texts(1_500, seed=1), tmp_path / "new.csv")
    options = {"out": "new.parquet", "devices": 2, "device": "cpu", "precision": "fp32"}
    finished(start("topwork", "predict", run.folder, "new.csv", **options))
    shared, alone = pq.read_table(tmp_path / "new.parquet"), run.load().predict_table(new)
    np.testing.assert_allclose(shared["confidence"], alone["confidence"], atol=1e-4)


def test_a_process_that_dies_ends_the_job(start, tiny_text_backbone):
    options = OPTIONS | {"methods": "probe,full", "backbone": tiny_text_backbone, "epochs": 10**6}
    job = start("topwork", "compare", "texts.csv", devices=2, out="run", **options)
    assert any(line.startswith("probe:") for line in job.stdout)
    (follower,) = (p for p in psutil.Process(job.pid).children() if "follower" in str(p.cmdline()))
    follower.kill()
    said, _ = job.communicate(timeout=60)
    assert (job.returncode, "Traceback" in said) == (1, False)
    assert "Another process of this job has ended" in said


def test_tensorboard_gets_the_curves_and_the_scores(train):
    run = train(samples.texts(), methods="mlp", epochs=3, track="tensorboard")
    logged, mlp = (
        EventAccumulator(str(run.folder / "tensorboard")).Reload(),
        run.results.scored["mlp"],
    )
    losses = [event.value for event in logged.Scalars("mlp/validation_loss")]
    assert losses == pytest.approx([epoch.validation_loss for epoch in mlp.curve])
    assert logged.Scalars("mlp/test_accuracy")[0].value == pytest.approx(mlp.test["accuracy"].value)


def test_only_the_allotted_cores_are_used():
    code = (
        "import torch; torch.set_num_threads(8); import topwork.finetune.backbones.hardware as h; "
    )
    code += "h.Hardware.choose(); print(torch.get_num_threads())"
    command = [
        "taskset",
        "--cpu-list",
        str(min(os.sched_getaffinity(0))),
        sys.executable,
        "-c",
        code,
    ]
    assert subprocess.check_output(command, text=True) == "1\n"
