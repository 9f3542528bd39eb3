"""Time limits, on a clock that only passes over rows can move, so that nothing here is timed."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

import topwork
from tests import samples
from topwork.baselines import knn
from topwork.finetune.backbones.text import TextBackbone
from topwork.finetune.backbones.vision import VisionBackbone
from topwork.finetune.core import budget, catalogue, hub
from topwork.finetune.core.events import listening
from topwork.finetune.tasks import ValidationScore
from topwork.finetune.training import loop
from topwork.service.experiment import profiler, training, tuning
from topwork.service.experiment.cost_model import CostModel
from topwork.service.experiment.ranking import Ranker
from topwork.service.experiment.scheduler import Scheduler
from topwork.service.registry import METHODS

DATA = samples.noisy(samples.texts(200), 0.3)
SECONDS_A_ROW = 0.1


@pytest.fixture
def clock(monkeypatch):
    """A text costs SECONDS_A_ROW in a backbone of width 64, and thrice that to train on."""
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.seconds

    def charging(kind, cost):
        forward = kind.forward

        def charged(backbone, batch):
            clock.seconds += cost(backbone, batch) * (3 if torch.is_grad_enabled() else 1)
            return forward(backbone, batch)

        monkeypatch.setattr(kind, "forward", charged)

    charging(TextBackbone, lambda b, x: SECONDS_A_ROW * x.rows * b.model.config.hidden_size / 64)
    charging(VisionBackbone, lambda b, x: SECONDS_A_ROW * x.values[..., 0].numel() / 64**2)
    encode = profiler.Profiler.raw
    monkeypatch.setattr(profiler.Profiler, "raw", lambda self: encode(self) + 1e-4)
    monkeypatch.setattr(profiler, "BATCHES_TIMED", 0.05)
    for module in budget, loop, profiler, training, tuning:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(budget, "_seconds_downloading", 0.0)
    return clock


@pytest.fixture
def two_sizes(monkeypatch, tmp_path, tiny_text_backbone):
    large = samples.random_text_backbone(tmp_path / "large", hidden_size=256)
    entries = [
        catalogue.Entry(tiny_text_backbone, "English text", 1, "MIT", 1, large),
        catalogue.Entry(large, "English text", 1_000, "MIT", 4),  # Too large to rank on a CPU.
    ]
    monkeypatch.setattr(catalogue, "CATALOGUE", entries)
    for entry in entries:
        monkeypatch.setitem(catalogue.ENTRIES, entry.name, entry)
    return tiny_text_backbone, large


@pytest.mark.parametrize("limit", [60, 200, 500])
@pytest.mark.parametrize("options", [{}, {"refit": True}, {"search": {"weight_decay": [0, 1]}}])
def test_a_run_ends_inside_its_limit_with_a_usable_model(train, clock, limit, options):
    run = train(DATA, time_limit=limit, methods="constant,linear,probe,svm,top,full", **options)
    assert clock.seconds <= 1.05 * limit
    assert run.results.scored[run.best].test["accuracy"].value > 0.6
    assert all(method.out_of_time for method in run.results.failed.values())


def test_a_method_that_is_cut_short_is_marked_and_not_held_against_fine_tuning(train, clock):
    run = train(DATA, time_limit=250, methods="linear,probe,full")
    full = run.results.scored["full"]
    assert full.cut_short
    assert 0 < full.curve[-1].number < 2
    assert not run.results.scored["probe"].cut_short
    assert any("did not let full finish, so this run cannot say" in line for line in run.verdict)
    assert not any("cannot tell whether fine-tuning" in line for line in run.verdict)
    assert "There was not time to tell" in (run.folder / "report.md").read_text()


def test_spare_time_goes_to_other_learning_rates(train, clock):
    full = train(DATA, time_limit=9_000, methods="full").results.scored["full"]
    usual, *others = (tried.options["learning_rate"] for tried in full.sweep)
    assert others == pytest.approx([usual / 2, usual * 2])
    assert full.validation["accuracy"] == max(tried.score for tried in full.sweep)
    assert not full.cut_short


@pytest.mark.parametrize(("limit", "size"), [(300, 0), (2_000, 1)])
def test_the_large_backbone_is_taken_only_if_there_is_time(train, clock, two_sizes, limit, size):
    run = train(DATA, time_limit=limit, backbone=None, methods="probe,top")
    assert run.results.backbone == two_sizes[size]
    assert list(run.results.scored) == ["probe", "top"]


@pytest.mark.parametrize(("loss", "size", "has_all_rows"), [(1.1, 0, True), (2, 1, False)])
def test_rows_are_dropped_only_to_keep_a_far_better_backbone(
    train, clock, two_sizes, monkeypatch, loss, size, has_all_rows
):
    def score(_, recipe):
        return ValidationScore(0.5, loss if recipe.backbone == two_sizes[0] else 1, "accuracy")

    monkeypatch.setattr(Ranker, "_score", score)
    results = train(DATA, time_limit=340, backbone=two_sizes, methods="probe").results
    assert results.backbone == two_sizes[size]
    assert (results.setup.train_share == 1) == has_all_rows


def test_a_slow_baseline_leaves_the_time_that_one_pretrained_method_needs(clock):
    costs = CostModel(seconds_a_row=0.01, train=2_000, validation=300, test=700, has_pairs=False)
    scheduler = Scheduler(costs, budget.UNLIMITED.within(hard=38))
    later = {name: METHODS[name] for name in ("probe", "svm")}
    clock.seconds = scheduler.to_fit(METHODS["mlp"], later).hard_deadline
    assert 0 < clock.seconds < 4
    assert scheduler.to_fit(later.pop("probe"), later).left > costs.embedding()


def test_a_named_backbone_is_kept_however_much_time_there_is(train, clock, two_sizes):
    assert train(DATA, time_limit=9_000, methods="probe").results.backbone == two_sizes[0]


def test_images_shrink_to_fit(train, clock, tmp_path):
    backbone = samples.random_vision_backbone(tmp_path / "vision")
    run = train(samples.pictures(100), backbone=backbone, time_limit=42, methods="probe")
    assert run.results.setup.options["image_size"] == 48
    assert run.load().preprocessor.parts["image"].side == 48


def test_rows_are_dropped_only_when_nothing_else_fits(train, clock):
    results = train(DATA, time_limit=78, methods="probe").results
    assert 180 <= results.rows.train < 360
    assert results.rows.train + results.rows.left_out == 360
    assert any("of the training rows" in notice for notice in results.notices)


@pytest.mark.parametrize("options", [{"methods": "probe"}, {"methods": "full", "refit": True}])
def test_a_limit_that_is_too_short_is_refused_with_one_that_does(train, clock, tmp_path, options):
    with pytest.raises(topwork.InputError, match="is too short") as refusal:
        train(DATA, time_limit=20, out=tmp_path / "refused", **options)
    assert not (tmp_path / "refused").exists()
    needed = int(re.search(r"about (\d+) seconds", str(refusal.value))[1])
    assert 20 < needed < 300
    assert train(DATA, time_limit=needed, **options).best == options["methods"]


def test_downloads_do_not_count(train, clock, monkeypatch, tiny_text_backbone):
    def slow_download(*args, **kwargs):
        clock.seconds += 1_000
        return tiny_text_backbone

    monkeypatch.setattr("huggingface_hub.snapshot_download", slow_download)
    assert hub.fetch("some/model", weights=True).samefile(tiny_text_backbone)
    assert train(DATA, time_limit=200, backbone="some/model", methods="probe").best == "probe"


def test_a_run_that_was_stopped_keeps_its_plan(train, clock, two_sizes, monkeypatch, tmp_path):
    def stop(event):
        if event == training.Started("probe"):
            raise KeyboardInterrupt

    options = {"time_limit": 2_000, "backbone": None, "methods": "probe", "out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt), listening(stop):
        train(DATA, **options)
    kept = json.loads((tmp_path / "run/.unfinished/progress/setup.json").read_text())
    with monkeypatch.context() as patch:
        patch.delattr(profiler.Profiler, "backbones")
        assert train(DATA, **options).results.setup.model_dump() == kept
    assert kept["options"] == {"backbone": two_sizes[1]}
    assert not (tmp_path / "run/.unfinished").exists()


def test_a_limit_does_not_go_with_reruns(train):
    with pytest.raises(topwork.InputError, match="cannot go with --repeats"):
        train(DATA, time_limit=100, repeats=2)


def test_a_searched_value_that_has_no_time_does_not_cost_the_others(train, clock):
    run = train(DATA, time_limit=100, methods="probe", search="max-tokens=32,64")
    probe = run.results.scored["probe"]
    assert [tried.fault for tried in probe.sweep] == [None, "no time"]
    assert probe.cut_short


def test_values_that_share_the_embeddings_are_all_tried(train, clock):
    run = train(DATA, time_limit=105, methods="probe", search="l2=0.001,0.01,0.1")
    assert not any(tried.fault for tried in run.results.scored["probe"].sweep)


def test_training_stops_in_time_when_an_epoch_is_one_batch(train, clock):
    run = train(DATA, time_limit=900, methods="full", batch_size=360, epochs=30)
    assert clock.seconds <= 900
    assert run.results.scored["full"].cut_short


def test_a_slow_candidate_does_not_cost_the_run(train, clock, two_sizes):
    run = train(DATA, time_limit=200, backbone=two_sizes[::-1], methods="probe")
    assert run.results.backbone == two_sizes[0]


def test_knn_leaves_the_later_baselines_their_time(train, clock, monkeypatch):
    def slowly(*args):
        clock.seconds += 1
        return dense_rows(*args)

    dense_rows = knn._dense_rows
    monkeypatch.setattr(knn, "_dense_rows", slowly)
    monkeypatch.setattr(knn, "MAX_NUMBERS_AT_ONCE", 1)
    results = train(samples.houses(2_000), label="price", time_limit=30).results
    assert results.methods["knn"].out_of_time
    assert not results.scored["trees"].cut_short
