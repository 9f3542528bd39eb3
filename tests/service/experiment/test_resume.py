"""A stopped run goes on, and ends as an unbroken one does. TOPWORK_KILLS=50 is the long form."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.csv
import pytest
from safetensors import SafetensorError

import topwork
from tests import samples
from topwork.baselines import linear
from topwork.finetune.core.events import Finished, Progress, Resumed, listening
from topwork.finetune.models import model_folder
from topwork.finetune.training import checkpoints, records
from topwork.finetune.training.step import TrainStep
from topwork.service import run_folder
from topwork.service.evaluation import verdict

KILLS = int(os.environ.get("TOPWORK_KILLS", 3))
DATA = samples.noisy(samples.texts(), 0.3)
WITH_MANY_CHECKPOINTS = """
import sys
from topwork.finetune.training import checkpoints
from topwork.service.cli import main
checkpoints.SECONDS_APART, checkpoints.MAX_SHARE_OF_THE_TIME = 0.02, 0.5
sys.exit(main())
"""


@pytest.fixture
def _every_step_is_kept(monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_APART", 0)
    monkeypatch.setattr(checkpoints, "MAX_SHARE_OF_THE_TIME", float("inf"))


@pytest.fixture
def steps(monkeypatch):
    taken, step = [], TrainStep.step
    monkeypatch.setattr(TrainStep, "step", lambda *arguments: taken.append(step(*arguments)))
    return taken


def outcome(run):
    """Every model's bytes, and all of the results but the timings."""

    def untimed(value):
        if isinstance(value, dict):
            return {
                k: untimed(v) for k, v in value.items() if not k.endswith(("seconds", "verdict"))
            }
        return list(map(untimed, value)) if isinstance(value, list) else value

    assert {path.name for path in Path(run).iterdir()} <= set(run_folder.ENTRIES)
    results = untimed(run_folder.read_results(Path(run)).model_dump())
    return results, model_folder.checksums(Path(run, "models"))


def stopping(should_stop):
    def listen(event):
        if should_stop(event):
            raise KeyboardInterrupt

    return listening(listen)


CASES = {
    "text": (DATA, {"methods": "mlp,top,lora,full,distil", "refit": True}),
    "a warm refit": (DATA, {"methods": "full", "batch_size": 4}),
    "search and repeats": (DATA, {"methods": "mlp", "search": "l2=0,0.1", "repeats": 2}),
    "few rows": (samples.texts(8), {"methods": "probe,full", "test": DATA, "batch_size": 4}),
    "images": (samples.pictures(), {"methods": "full,scratch", "augment": True, "image_size": 32}),
}


@pytest.mark.usefixtures("_every_step_is_kept", "brief_baselines")
@pytest.mark.parametrize("case", CASES)
def test_a_run_stopped_again_and_again_repeats_no_step_and_ends_the_same(
    case, train, steps, tmp_path, request
):
    data, options = CASES[case]
    options = {"epochs": 2, "batch_size": 16} | options
    if case == "few rows":
        request.getfixturevalue("fine_tuned_folds")
    if case == "images":
        options["backbone"] = samples.random_timm_backbone(tmp_path / "timm", "test_resnet")
    whole = outcome(train(data, **options))
    needed, stops, run = len(steps), 0, None
    steps.clear()
    while not run:
        last = len(steps) + max(3, needed // 6)
        try:
            with stopping(lambda e, last=last: isinstance(e, Progress) and len(steps) == last):
                run = train(data, out=tmp_path / "broken", **options)
        except KeyboardInterrupt:
            stops += 1
    assert stops >= 2
    assert len(steps) == needed
    assert outcome(run) == whole


def test_runs_that_are_killed_at_random_moments_end_the_same(tmp_path, tiny_text_backbone):
    pyarrow.csv.write_csv(samples.noisy(samples.texts(100), 0.3), tmp_path / "data.csv")
    options = ["--backbone", tiny_text_backbone, "--device", "cpu", "--epochs", "4"]
    command = [sys.executable, "-c", WITH_MANY_CHECKPOINTS, "compare", "data.csv", *options]

    def start(out):
        """Once it has imported its libraries, and its first method has ended."""
        run = subprocess.Popen(
            [*command, "--out", out],
            cwd=tmp_path,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        assert any(line.startswith(b"constant") for line in run.stderr)
        return run

    whole, started = start("whole"), time.monotonic()
    assert "Traceback" not in str(whole.communicate())
    rng, seconds, kills, number = random.Random(0), time.monotonic() - started, 0, 0
    while True:
        run = start(out := f"broken-{number}")
        try:
            run.wait(rng.uniform(0, 0.6 * seconds) if kills < KILLS else None)
        except subprocess.TimeoutExpired:
            run.send_signal([signal.SIGKILL, signal.SIGTERM, signal.SIGINT][kills % 5 % 3])
            kills += 1
        run.communicate()
        if (tmp_path / out / run_folder.RESULTS).exists():
            for leftover in tmp_path.glob(f"{out}/.*"):  # It was killed while it tidied up.
                assert run.returncode
                leftover.rename(tmp_path / f"{out}{leftover.name}")
            assert outcome(tmp_path / out) == outcome(tmp_path / "whole")
            number += 1
            if kills == KILLS:
                break


@pytest.fixture
def stopped(train, tmp_path):
    """After linear, and before knn."""
    options = {"methods": "linear,knn", "out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt), stopping(lambda event: isinstance(event, Finished)):
        train(DATA, **options)
    return options


def resumptions(train, data, **options):
    events = []
    with listening(events.append):
        train(data, **options)
    return [event.text for event in events if isinstance(event, Resumed)]


def test_a_change_is_named_and_loses_nothing(train, stopped):
    with pytest.raises(topwork.InputError, match=r"differs in --l2 \(it was not given\)\."):
        train(DATA, **stopped, l2=0.1)
    shouted = DATA.set_column(0, "text", [[text.upper() for text in DATA["text"].to_pylist()]])
    with pytest.raises(topwork.InputError, match="differs in the rows"):
        train(shouted, **stopped)
    assert resumptions(train, DATA, **stopped) == ["kept from the earlier try"]


def test_overwrite_starts_a_changed_run_again(train, stopped):
    (said,) = resumptions(train, DATA, **stopped, seed=1, overwrite=True)
    assert "--seed (it was 0)" in said


@pytest.mark.parametrize("file", ["models/linear/head.safetensors", "progress/linear.safetensors"])
def test_damaged_work_is_done_again(train, stopped, file):
    damaged = stopped["out"] / run_folder.DRAFT / file
    damaged.write_bytes(damaged.read_bytes()[:-8])
    assert resumptions(train, DATA, **stopped) == []
    assert outcome(stopped["out"]) == outcome(train(DATA, methods="linear,knn"))


@pytest.mark.parametrize("renames", [0, 3, 9, 13])
def test_a_run_stopped_while_it_replaces_another_is_moved_in_whole(train, monkeypatch, renames):
    out, rename, done = train(DATA, methods="knn").folder, Path.rename, []

    def failing(path, target):
        if run_folder.RESULTS in os.listdir(out / run_folder.DRAFT) and len(done) >= renames:  # noqa: PTH208
            raise KeyboardInterrupt
        done.extend([path] * (out / run_folder.DRAFT / run_folder.RESULTS).exists())
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "rename", failing)
        train(DATA, methods="linear", out=out, overwrite=True)
    with monkeypatch.context() as patch:
        patch.delattr(verdict, "sentences")  # Nothing is trained again.
        train(DATA, methods="linear", out=out, overwrite=True)
    assert outcome(out) == outcome(train(DATA, methods="linear"))


@pytest.mark.usefixtures("_every_step_is_kept")
def test_a_method_that_fails_again_costs_no_other_its_checkpoint(
    train, monkeypatch, tmp_path, steps
):
    monkeypatch.delattr(linear, "solve_head")
    options = {"methods": "linear,mlp", "epochs": 2, "out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt), stopping(lambda _: len(steps) == 3):
        train(DATA, **options)
    assert resumptions(train, DATA, **options) == ["going on from step 3"]


def test_a_model_that_only_the_earlier_try_made_is_dropped(train, stopped):
    models = stopped["out"] / run_folder.DRAFT / "models"
    shutil.copytree(models / "linear", models / "lora")
    assert outcome(train(DATA, **stopped)) == outcome(train(DATA, methods="linear,knn"))


def test_overwrite_with_no_out_never_takes_a_finished_run(train, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    first = train(DATA, methods="linear", out=None)
    assert train(DATA, methods="knn", out=None, overwrite=True).folder != first.folder


def full_disk(*_):
    raise SafetensorError(f"I/O error: No space left on device (os error {errno.ENOSPC})")


def test_a_full_disk_stops_the_run_plainly_and_loses_nothing(train, stopped, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room to write"):  # noqa: PT012
        patch.setattr(model_folder, "save_file", full_disk)
        train(DATA, **stopped)
    assert resumptions(train, DATA, **stopped) == ["kept from the earlier try"]


@pytest.mark.usefixtures("_every_step_is_kept")
def test_only_the_latest_checkpoint_is_kept_and_training_can_do_without(train, monkeypatch):
    save, held = records.save_file, []

    def counting(tensors, path, metadata):
        if path.parent.name == "mlp":
            held.append(len(list(path.parent.iterdir())))
            if len(held) > 5:
                full_disk()
        save(tensors, path, metadata)

    monkeypatch.setattr(records, "save_file", counting)
    run = train(DATA, methods="mlp", epochs=3)
    assert max(held) == 1
    assert any("no room for a checkpoint" in notice for notice in run.results.notices)
