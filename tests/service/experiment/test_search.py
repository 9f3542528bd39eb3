import pytest

import topwork
from tests import samples

DATA = samples.noisy(samples.texts(60), 0.3)


def test_each_combination_scores_what_it_scores_alone_and_the_best_is_kept(train):
    search = {"learning-rate": [1e-3, 1e-2], "top_blocks": [1, 2]}
    run = train(DATA, methods="probe,top", epochs=3, search=search)
    top = run.results.scored["top"]
    assert len(top.sweep) == 4
    for tried in top.sweep:
        alone = train(DATA, methods="top", epochs=3, **tried.options).results.scored["top"]
        assert tried.score == alone.validation["accuracy"]
        if tried.chosen:
            assert (top.test, top.curve[-1].train_loss) == (alone.test, alone.curve[-1].train_loss)
    assert top.validation["accuracy"] == max(tried.score for tried in top.sweep)
    assert not run.results.scored["probe"].sweep
    assert "learning-rate 0.01" in (run.folder / "report.html").read_text()


def test_an_option_of_the_reading_gives_each_value_its_own_features(train):
    run = train(samples.texts(60), methods="probe", search="max-tokens=4,64")
    short, long = run.results.scored["probe"].sweep
    assert short.score < long.score
    assert run.load().preprocessor.parts["text"].max_tokens == 64


def test_values_for_a_backbone_do_not_weaken_a_baseline(train):
    searched = train(DATA, methods="mlp", search="learning-rate=1e-7").results.scored["mlp"]
    assert searched.test == train(DATA, methods="mlp").results.scored["mlp"].test


def test_a_value_that_diverges_does_not_cost_the_others(train):
    full = train(DATA, methods="full", epochs=1, search="learning-rate=1e30,1e-4").results
    assert [(t.fault, t.chosen) for t in full.scored["full"].sweep] == [
        ("diverged", False),
        (None, True),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": "learning-rte=1,2"}, 'Did you mean "learning_rate"'),
        ({"search": "seed=1,2"}, 'cannot try "seed"'),
        ({"search": "epochs"}, "has no values"),
        ({"search": "epochs=1,many"}, "--epochs cannot be many"),
        ({"search": "epochs=1,2", "epochs": 3}, "both given and searched"),
        ({"search": "lora-rank=1,2"}, "It is for lora"),
        ({"search": "image-size=32,64"}, "needs a column of image"),
        ({"search": "top-blocks=1,9"}, "has only 3 blocks"),
        ({"search": "max-tokens=16,9999"}, "reads at most"),
        ({"search": {"epochs": list(range(1, 30)), "l1": list(range(9))}}, "261 combinations"),
    ],
)
def test_a_bad_search_is_refused_before_training(train, options, message):
    with pytest.raises(topwork.InputError, match=message):
        train(DATA, **options)


def test_a_backbones_learning_rate_does_not_weaken_the_baseline(train):
    run = train(samples.texts(), methods="mlp,top", learning_rate=1e-7, epochs=10)
    assert run.results.scored["mlp"].validation["accuracy"] > 0.9
