"""The best method, and what pretraining and fine-tuning bought, in plain sentences."""

from collections.abc import Sequence
from statistics import stdev
from typing import NamedTuple

from topwork.finetune.core import metrics
from topwork.finetune.core.errors import counted, listed, quoted
from topwork.service.registry import FROM_SCRATCH, PRETRAINED, Family
from topwork.service.results import NO_TEST, REFIT, Against, Difference, Results, Scored
from topwork.service.wording import amount, duration, ends, figure, span, unit


class Question(NamedTuple):
    subject: str
    sides: tuple[Sequence[Family], Sequence[Family]]
    """The families that have what is being valued, and those that they are measured against."""
    opponent: str


QUESTIONS = {
    "pretraining": Question("pretraining", (PRETRAINED, FROM_SCRATCH), "the best baseline"),
    "fine-tuning": Question(
        "fine-tuning", (["fine-tuned"], ["frozen"]), "the best on frozen features"
    ),
    "weights": Question(
        "starting from pretrained weights",
        (["fine-tuned"], ["untrained"]),
        "the same network from random weights",
    ),
}
ALSO_SAID = ("roc_auc", "average_precision", "micro_f1", "r2", "rmse", "mae", "pearson")
DECISIONS = {
    "replace": "Replace {}",
    "keep": "Keep {}",
    "cannot tell": "The test cannot tell whether to replace {}",
}


def is_undecided_for_time(question: str, results: Results) -> bool:
    """Whether the side that lost or drew might have won, had the time limit let it finish."""
    gap, (ours, _) = results.differences[question], QUESTIONS[question].sides
    return gap.low <= 0 and bool(_hurried(ours, results))


def is_disputed(question: str, results: Results) -> bool:
    """Whether the test clearly favours one side, and the held-out rows chose the other."""
    gap, (ours, theirs) = results.differences[question], QUESTIONS[question].sides
    losers = theirs if gap.low > 0 else ours if gap.high < 0 else ()
    is_a_loser = results.scored[results.best].family in losers
    return is_a_loser and not is_undecided_for_time(question, results)


def sentences(results: Results) -> list[str]:
    return [
        *on_the_best(results),
        *on_transfer(results),
        *on_repeats(results),
        *on_more_rows(results),
        *on_the_old_model(results.against),
    ]


def on_the_best(results: Results) -> list[str]:
    name, best, metric = results.best, results.scored[results.best], results.metric
    shown = {each: figure(each, score.value) for each, score in best.test.items()}
    low, high = ends(metric, best.test[metric])
    weighted = f', weighted by "{results.recipe["weight"]}"' * results.weighted
    how = "in cross-validation" if best.cross_validation else "on validation rows"
    how = f"chosen {how}" if results.ties else f"the best {how}"
    choice = f"Use {name}, {how}. It" if len(results.scored) > 1 else name
    said = [
        f"{choice} scores {shown[metric]} {metrics.title(metric)} on "
        f"{counted(results.rows.test, 'test row')}{weighted} (95% interval {low} to {high}).",
        *(each.evidence for each in results.findings if each.kind == NO_TEST),
        *on_the_leak(results),
    ]
    if others := [each for each in ALSO_SAID if each in shown and each != metric]:
        scores = ", ".join(f"{metrics.title(each)} {shown[each]}" for each in others)
        said.append(f"Its other test scores: {scores}.")
    if "coverage" in shown:
        said.append(f"Its 90% prediction intervals hold {shown['coverage']} of the test values.")
    said += on_the_threshold(results)
    if results.ties:
        tiebreak = "Brier score" if results.task.classes else "loss"
        said.append(
            f"Held-out rows do not show {name} to be better than {' or '.join(results.ties)}. "
            f"The {tiebreak} broke the tie."
        )
    return [*said, *on_the_folds(results)]


def on_the_threshold(results: Results) -> list[str]:
    """Of the model that the run stands for. A refit's may come from more rows."""
    refit = results.refit if results.tested == REFIT else None
    subject, model = ("Its refit", refit) if refit else ("It", results.scored[results.best])
    if not (threshold := model.rule.get("threshold")):
        return []
    if threshold == 1:
        return [f"{subject} never says yes: no threshold kept --min-precision on held-out rows."]
    precision, recall = (figure(each, model.test[each].value) for each in ("precision", "recall"))
    return [
        f'{subject} says "{results.task.positive}" above a probability of {threshold:.3g}, chosen '
        f"on held-out rows, for {precision} precision at {recall} recall."
    ]


def on_the_folds(results: Results) -> list[str]:
    if not (folds := results.folds):
        return []
    metric = results.metric
    return [
        f"Over {len(folds.chosen)} folds, which test {counted(folds.rows, 'row')} once each, the "
        f"method that each fold chose ({listed(dict.fromkeys(folds.chosen), 12)}) scores "
        f"{figure(metric, folds.score.value)} (95% interval {span(metric, folds.score)})."
    ]


def on_the_leak(results: Results) -> list[str]:
    if not (leak := results.leak):
        return []
    metric, it = results.metric, "them" if leak.columns[1:] else "it"
    without = f"This run has no score without {it}."
    if leak.score:
        without = (
            f"Without {it}, {leak.method} scores {figure(metric, leak.score.value)} "
            f"{metrics.title(metric)} (95% interval {span(metric, leak.score)})."
        )
    return [f"But {quoted(leak.columns)} may give the label away. {without}"]


def on_transfer(results: Results) -> list[str]:
    said = [_answer(question, gap, results) for question, gap in results.differences.items()]
    is_open = (
        gap.low <= 0 <= gap.high or is_disputed(question, results)
        for question, gap in results.differences.items()
    )
    if results.folds_would_help and any(is_open):
        said.append("One split of so few rows cannot settle this. --folds 5 tests every row.")
    finished = {name: each for name, each in results.scored.items() if not each.cut_short}
    if unmoved := [name for name, method in finished.items() if method.kept_its_start]:
        said.append(
            f"No epoch of {' or '.join(unmoved)} beat the starting point on validation rows, "
            "so the pretrained weights were kept (epoch 0)."
        )
    return said


def on_the_refit(results: Results) -> list[str]:
    """It is no part of the verdict, which compares methods that learnt from the same rows."""
    if not (refit := results.refit):
        return []
    metric, score = results.metric, refit.test[results.metric]
    shown = f"{figure(metric, score.value)} {metrics.title(metric)}"
    shown += f" (95% interval {span(metric, score)})"
    outcome = (
        f"It cannot be tested, having learnt the test rows. The earlier model scored {shown}."
        if refit.test_is_of_the_earlier_model
        else f"It scores {shown} on the test rows."
    )
    hurry = ", until the time limit cut it short" * refit.cut_short
    use = "The run folder stands for it."
    if results.model == results.best:
        use = "Name that folder to use it: the run's stands for the earlier model."
    return [
        f"Refit: {refit.model} is {refit.method} after learning from {counted(refit.rows, 'row')}"
        f"{hurry}. {outcome} {use}"
    ]


def on_repeats(results: Results) -> list[str]:
    if not (repeats := results.repeats.get(results.best)):
        return []
    metric, changes = results.metric, {"split": repeats.splits, "training seed": repeats.seeds}
    moves = [
        f"another {change} by {amount(metric, stdev(scores))} {unit(metric)}"
        for change, scores in changes.items()
        if len(set(scores)) > 1
    ]
    return [f"Luck moves the score: {', and '.join(moves)} (standard deviations)."] * bool(moves)


def on_more_rows(results: Results) -> list[str]:
    if not (curve := results.learning_curve) or not (gain := curve.last_gain):
        return []
    value, low, high = (amount(results.metric, each) for each in (gain.value, gain.low, gain.high))
    outlook = "More labels should help" if gain.low > 0 else "More labels are not shown to help"
    return [
        f"{outlook}: going from {curve.rows[-2]:,} to {curve.rows[-1]:,} training rows gained "
        f"{value} {unit(results.metric)} (95% interval {low} to {high})."
    ]


def decision(against: Against) -> str:
    """With a place for the old model's name."""
    is_clear = against.difference.low > 0 or against.difference.high < 0
    is_a_trade_off = is_clear and against.decision == "cannot tell"
    return "Replacing {} is a trade-off" if is_a_trade_off else DECISIONS[against.decision]


def on_the_old_model(against: Against | None) -> list[str]:
    if not against:
        return []
    metric, gain = against.metric, against.difference
    unseen = (
        "that the old one may have trained on"
        if against.trained_on is None
        else "that neither trained on"
    )
    new, old = figure(metric, against.new), figure(metric, against.old)
    value, low, high = (amount(metric, each) for each in (gain.value, gain.low, gain.high))
    said = [
        f"{decision(against).format(against.model)}: the new model scores "
        f"{new} {'weighted ' * against.weighted}{metrics.title(metric)} against {old} "
        f"on {counted(against.rows, 'row')} {unseen}, a gain of {value} "
        f"{unit(metric)} (95% interval {low} to {high})."
    ]
    if shared := against.shared_classes:
        low, high = (amount(metric, end) for end in (shared.difference.low, shared.difference.high))
        said.append(
            f"On the {counted(shared.rows, 'row')} of the classes that both models have, it scores "
            f"{figure(metric, shared.new)} against {figure(metric, shared.old)} "
            f"(95% interval of the gain {low} to {high})."
        )
    if worse := [each.label for each in against.worse]:
        said.append(f"F1 fell for {counted(len(worse), 'class')}, most of all {quoted(worse[:3])}.")
    return said


def _answer(name: str, gap: Difference, results: Results) -> str:
    metric, methods, question = results.metric, results.scored, QUESTIONS[name]
    ours, theirs = (duration(methods[each].fit_seconds) for each in (gap.method, gap.against))
    pair = f"{gap.method} against {gap.against}, {question.opponent}"
    pair += ", over all the folds" * bool(results.folds)
    cost = f"Training took {ours} against {theirs}."
    value, low, high = (amount(metric, abs(each)) for each in (gap.value, gap.low, gap.high))
    differs = f"differs by {'-' if gap.value < 0 else '+'}{value} {unit(metric)}"
    if is_undecided_for_time(name, results):
        return (
            f"The time limit did not let {_hurried(question.sides[0], results)} finish, "
            f"so this run cannot say what {question.subject} is worth. So far {pair}, {differs}."
        )
    if is_disputed(name, results):
        where = " in the first fold" * bool(results.folds)
        return (
            f"The evidence on {question.subject} is mixed. On the test rows {pair}, {differs} "
            f"(95% interval {amount(metric, gap.low)} to {amount(metric, gap.high)}), but "
            f"held-out rows chose {results.best}{where}. {cost}"
        )
    if gap.low > 0 and (hurried := _hurried(question.sides[1], results)):
        cost += f" The time limit did not let {hurried} finish, so the gain may be less."
    if gap.low > 0 or gap.high < 0:
        change, ends = (
            ("gained", f"{low} to {high}") if gap.low > 0 else ("lost", f"{high} to {low}")
        )
        return (
            f"{question.subject.capitalize()} {change} {value} {unit(metric)} "
            f"(95% interval {ends}): {pair}. {cost}"
        )
    return (
        f"The test cannot tell whether {question.subject} helped: {pair}, {differs}. "
        f"A gain of up to {high} is still plausible, as is a loss of {low}. {cost}"
    )


def _hurried(families: Sequence[Family], results: Results) -> str:
    """The methods of these families that the time limit cut short or left out."""
    return " or ".join(
        name
        for name, method in results.methods.items()
        if (method.cut_short if isinstance(method, Scored) else method.out_of_time)
        and method.family in families
    )
