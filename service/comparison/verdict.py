"""Which method is best, and what pretraining and fine-tuning bought, in plain sentences."""

from collections.abc import Mapping
from statistics import stdev

from topwork.finetune import metrics
from topwork.finetune.errors import counted, quoted
from topwork.service.comparison.intervals import Graded, paired_interval
from topwork.service.comparison.results import Against, Difference, Family, Results, Scored
from topwork.service.report.wording import amount, duration, figure, unit

# What is being valued: the families that have it, and those that they are measured against.
QUESTIONS: dict[str, tuple[list[Family], list[Family]]] = {
    "pretraining": (["frozen", "fine-tuned"], ["baseline"]),
    "fine-tuning": (["fine-tuned"], ["frozen"]),
}
OPPONENTS = {"pretraining": "the best baseline", "fine-tuning": "the best on frozen features"}
ALSO_SAID = ("roc_auc", "average_precision", "micro_f1", "r2", "rmse", "mae", "pearson")
DECISIONS = {
    "replace": "Replace {}",
    "keep": "Keep {}",
    "cannot tell": "The test cannot tell whether to replace {}",
}


def best_of(methods: Mapping[str, Scored], metric: str) -> str:
    """By validation score alone. Methods come cheapest first, and the first wins a tie."""
    sign = metrics.sign(metric)
    return max(methods, key=lambda name: sign * float(f"{methods[name].validation[metric]:.9g}"))


def differences(
    methods: Mapping[str, Scored], graded: Mapping[str, Graded]
) -> dict[str, Difference]:
    found, metric = {}, next(iter(graded.values())).task.metric
    for question, sides in QUESTIONS.items():
        groups = [{n: m for n, m in methods.items() if m.family in side} for side in sides]
        if all(groups):
            ours, theirs = (best_of(group, metric) for group in groups)
            interval = paired_interval(graded[ours], graded[theirs])
            found[question] = Difference(method=ours, against=theirs, **interval.model_dump())
    return found


def sentences(results: Results) -> list[str]:
    return [
        *on_the_best(results),
        *on_transfer(results),
        *on_repeats(results),
        *on_more_rows(results),
        *on_the_rival(results.against),
    ]


def on_the_best(results: Results) -> list[str]:
    name, best, metric = results.best, results.scored[results.best], results.metric
    shown = {each: figure(each, score.value) for each, score in best.test.items()}
    low, high = (figure(metric, end) for end in (best.test[metric].low, best.test[metric].high))
    choice = f"Use {name}, the best on validation rows. It" if len(results.scored) > 1 else name
    said = [
        f"{choice} scores {shown[metric]} {metrics.title(metric)} on "
        f"{counted(results.rows.test, 'test row')} (95% interval {low} to {high})."
    ]
    if (threshold := best.rule.get("threshold")) == 1:
        said.append("It never says yes: no threshold kept --min-precision on validation rows.")
    elif threshold:
        said.append(
            f'It says "{results.task.positive}" above a probability of {threshold:.3g}, chosen on '
            f"validation rows, for {shown['precision']} precision at {shown['recall']} recall."
        )
    if others := [each for each in ALSO_SAID if each in shown and each != metric]:
        scores = ", ".join(f"{metrics.title(each)} {shown[each]}" for each in others)
        said.append(f"Its other test scores: {scores}.")
    if "coverage" in shown:
        said.append(f"Its 90% prediction intervals hold {shown['coverage']} of the test values.")
    return said


def on_transfer(results: Results) -> list[str]:
    said = [_answer(question, gap, results) for question, gap in results.differences.items()]
    tuning = results.differences.get("fine-tuning")
    if tuning and results.best == (
        tuning.against if tuning.low > 0 else tuning.method if tuning.high < 0 else None
    ):
        said.append(
            f"The test rows thus disagree with the validation rows, which chose {results.best}. "
            "--repeats or more rows would settle it."
        )
    if unmoved := [name for name, method in results.scored.items() if method.kept_its_start]:
        said.append(
            f"No epoch of {' or '.join(unmoved)} beat the starting point on validation rows, "
            "so the pretrained weights were kept (epoch 0)."
        )
    return said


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


def on_the_rival(against: Against | None) -> list[str]:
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
        f"{DECISIONS[against.decision].format(against.model)}: the new model scores "
        f"{new} {metrics.title(metric)} against {old} "
        f"on {counted(against.rows, 'row')} {unseen}, a gain of {value} "
        f"{unit(metric)} (95% interval {low} to {high})."
    ]
    if worse := [each.label for each in against.worse]:
        said.append(f"F1 fell for {counted(len(worse), 'class')}, most of all {quoted(worse[:3])}.")
    return said


def _answer(question: str, gap: Difference, results: Results) -> str:
    metric, methods = results.metric, results.scored
    ours, theirs = (duration(methods[name].fit_seconds) for name in (gap.method, gap.against))
    pair = f"{gap.method} against {gap.against}, {OPPONENTS[question]}"
    cost = f"Training took {ours} against {theirs}."
    value, low, high = (amount(metric, abs(each)) for each in (gap.value, gap.low, gap.high))
    if gap.low > 0 or gap.high < 0:
        change, ends = (
            ("gained", f"{low} to {high}") if gap.low > 0 else ("lost", f"{high} to {low}")
        )
        return (
            f"{question.capitalize()} {change} {value} {unit(metric)} "
            f"(95% interval {ends}): {pair}. {cost}"
        )
    return (
        f"The test cannot tell whether {question} helped: {pair}, differs by "
        f"{'-' if gap.value < 0 else '+'}{value} {unit(metric)}. A gain of up to {high} is still "
        f"plausible, as is a loss of {low}. {cost}"
    )
