import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests import samples
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.errors import NothingTrained
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.encoding.inputs import DenseInputs
from topwork.finetune.encoding.packing import Tokens
from topwork.finetune.methods import fine_tuning
from topwork.finetune.models.inference import longest_first
from topwork.finetune.models.network import LinearHead, Network
from topwork.finetune.tasks.classification import Classification
from topwork.finetune.training import batching
from topwork.finetune.training.schedule import Schedule
from topwork.finetune.training.step import TrainStep

NOISE = samples.noisy(samples.texts(), 1.0)


def test_training_stops_early_unless_the_epochs_are_given(train):
    free = train(NOISE, methods="mlp").results.scored["mlp"].history
    assert free["epochs"][-1]["number"] == free["schedule"]["fewest_epochs"]
    fixed = train(NOISE, methods="mlp", epochs=70).results.scored["mlp"].history
    assert [epoch["number"] for epoch in fixed["epochs"]] == list(range(1, 71))


def test_training_goes_on_while_the_validation_loss_falls(train):
    run = train(samples.texts(), methods="mlp", learning_rate=2e-5)
    history = run.results.scored["mlp"].history
    planned = Schedule(**history["schedule"])
    assert planned.fewest_epochs < history["epochs"][-1]["number"] < planned.most_epochs


@pytest.mark.parametrize(
    ("losses", "is_enough"),
    [
        ({1: 0.5, 1.5: 0.6}, False),
        ({epochs: 0.8 ** np.log2(epochs) for epochs in (1, 1.5, 2, 2.5)}, False),
        ({epochs: 0.9 ** np.log2(epochs) for epochs in (1, 1.5, 2, 2.5)}, True),
        ({1: 0.3, 1.5: 0.5, 2: 0.4}, True),
        ({1: 0.9, 2: 0.7, 3: 0.6, 4: 0.5, 5: 0.4, 6: 0.45}, False),
    ],
    ids=[
        "too soon",
        "a fifth a doubling",
        "a tenth",
        "past its best",
        "one bad loss of many",
    ],
)
def test_early_stopping_judges_the_validation_losses(losses, is_enough):
    assert Schedule(2, 8, 1, 1.0).is_enough(losses) == is_enough


def test_a_tiny_set_is_not_stopped_while_it_warms_up():
    usual = {"batch_size": 8, "learning_rate": 1.0, "steps": 200, "epochs": (2, 6)}
    planned = Schedule.planned(Recipe(), rows=7, **usual)
    assert planned.rate_at(planned.fewest_epochs - 1) == 1


def test_an_evaluation_halfway_through_an_epoch_changes_nothing_after_it(train, monkeypatch):
    monkeypatch.setattr(fine_tuning, "MIN_STEPS", 1)

    def losses(**options):
        run = train(samples.noisy(samples.texts(), 0.3), methods="full", batch_size=2, **options)
        return {
            e["number"]: e["validation_loss"] for e in run.results.scored["full"].history["epochs"]
        }

    free, fixed = losses(), losses(epochs=2)
    assert 1.5 in free
    assert fixed == {number: free[number] for number in (0, 1, 2)}


def test_the_average_weighs_later_steps_more_and_leaves_training_alone():
    network = Network(None, LinearHead(4, 3))
    task, cpu = Classification("accuracy", (*"abc",)), Hardware.choose("cpu", "fp32")
    train_step, weight, path = (
        TrainStep(network, task.loss, Schedule(1, 1, 3, 0.1), Recipe(), cpu, {}),
        network.head.weight,
        [],
    )
    for rows in torch.randn(20, 3, 4, generator=torch.Generator().manual_seed(0)):
        train_step.step(DenseInputs(rows.numpy()), samples.evenly(torch.arange(3)), np.arange(3))
        path.append(weight.detach().numpy().copy())
    rising_cubes = [step * (step + 1) * (step + 2) for step in range(1, 21)]
    with train_step.averaged():
        expected = np.average(path, axis=0, weights=rising_cubes)
        np.testing.assert_allclose(weight.detach(), expected, atol=1e-6)
    np.testing.assert_array_equal(weight.detach(), path[-1])


def test_the_best_epochs_weights_are_kept(train):
    validation = samples.noisy(samples.texts(seed=1), 0.6)
    options = {"validation": validation, "test": validation, "epochs": 60, "learning_rate": 0.03}
    mlp = train(samples.noisy(samples.texts(), 0.6), methods="mlp", **options).results.scored["mlp"]
    scores = [epoch["validation_score"] for epoch in mlp.history["epochs"]]
    assert mlp.test["accuracy"].value == max(scores) > scores[-1]


def test_a_last_batch_of_one_row_trains_with_batch_norm(train, tmp_path):
    backbone = samples.random_timm_backbone(tmp_path / "backbone")
    held = {"validation": samples.pictures(2, seed=1), "test": samples.pictures(2, seed=2)}
    options = {"methods": "mlp,top,full", "batch_size": 8, "epochs": 1, "image_size": 32}
    results = train(samples.pictures(3), backbone=backbone, **held, **options).results
    assert list(results.scored) == ["mlp", "top", "full"]


@pytest.mark.parametrize("option", [{"l1": 0.01}, {"l2": 0.1}, {"weight_decay": 50}])
def test_each_penalty_shrinks_the_weights(train, option):
    def size(**options):
        run = train(samples.texts(), methods="mlp", epochs=10, **options)
        return load_file(run.folder / "models/mlp/head.safetensors")["first.weight"].abs().mean()

    assert size(**option) < 0.8 * size()


def test_the_users_settings_are_the_ones_used(train):
    options = {"learning_rate": 0.002, "batch_size": 5, "epochs": 2, "mlp_widths": "7,4"}
    run = train(samples.texts(), methods="top,full", max_tokens=6, **options)
    baseline = train(samples.texts(), methods="mlp", **options)
    for method in *run.results.scored.values(), baseline.results.scored["mlp"]:
        assert Schedule(**method.history["schedule"]) == Schedule(2, 2, 5, 0.002)
    assert baseline.load().network.head.rest[2].weight.shape == (4, 7)
    assert run.load("full").preprocessor.parts["text"].max_tokens == 6


def test_a_loss_that_turns_nan_in_half_precision_is_retried_in_fp32(train, monkeypatch):
    forward = Network.forward

    def overflowing(network, batch):
        is_half_training = network.training and torch.is_autocast_enabled("cpu")
        return forward(network, batch) * (torch.nan if is_half_training else 1)

    monkeypatch.setattr(Network, "forward", overflowing)
    results = train(samples.texts(), methods="probe,full", precision="bf16", epochs=1).results
    assert {name: m.precision for name, m in results.scored.items()} == {
        "probe": "bf16",
        "full": "fp32",
    }
    assert "full diverged in bf16, and was run again in fp32." in results.notices


def test_a_method_that_diverges_is_listed_as_failed_and_never_ranked(train):
    run = train(samples.texts(), methods="constant,top,full", learning_rate=1e30, epochs=2)
    assert run.best == "constant"
    for name in "top", "full":
        assert "NaN" in run.results.methods[name].error
    assert {path.name for path in (run.folder / "models").iterdir()} == {"constant", "refit"}


def test_a_run_with_no_model_at_all_is_an_error_and_leaves_nothing(train, tmp_path):
    with pytest.raises(NothingTrained, match="mlp: its loss was NaN"):
        train(samples.texts(), methods="mlp", learning_rate=1e30, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_rate_warms_up_and_then_holds():
    rates = [Schedule(1, 1, 1, 0.3).rate_at(step) for step in range(100)]
    np.testing.assert_allclose(rates, [*np.linspace(0.01, 0.3, 30), *[0.3] * 70])


@given(st.lists(st.integers(1, 50), min_size=1, max_size=300), st.integers(1, 40))
def test_every_row_is_in_exactly_one_batch(lengths, size):
    inputs, rows = Tokens.of([[1] * length for length in lengths]), np.arange(len(lengths))
    for batches in (
        batching.shuffled(inputs, rows, size, np.random.default_rng(0)),
        longest_first(inputs.sizes, 40, size),
    ):
        assert sorted(np.concatenate(batches)) == list(rows)
        assert max(map(len, batches)) <= size
