"""Which method is best, and what pretraining and fine-tuning bought, in plain sentences."""

from collections.abc import Mapping

import numpy as np

from topwork.finetune import metrics
from topwork.finetune.errors import counted
from topwork.finetune.tasks import Task, Truth
from topwork.service.comparison.intervals import paired_interval
from topwork.service.comparison.results import Difference, Family, Scored
from topwork.service.report.wording import amount, duration, figure, unit

# What is being valued: the families that have it, and those that they are measured against.
QUESTIONS: dict[str, tuple[list[Family], list[Family]]] = {
    "pretraining": (["frozen", "fine-tuned"], ["baseline"]),
    "fine-tuning": (["fine-tuned"], ["frozen"]),
}
ALSO_SAID = ("roc_auc", "average_precision", "micro_f1", "r2", "rmse", "mae", "pearson")
OPPONENTS = {"pretraining": "the best baseline", "fine-tuning": "the best on frozen features"}


def best_of(methods: Mapping[str, Scored], metric: str) -> str:
    """By validation score alone. Methods come cheapest first, and the first wins a tie."""
    return max(
        methods,
        key=lambda name: float(f"{metrics.sign(metric) * methods[name].validation[metric]:.9g}"),
    )


def differences(
    methods: Mapping[str, Scored],
    task: Task,
    truth: Truth,
    decisions: Mapping[str, np.ndarray],
) -> dict[str, Difference]:
    found = {}
    for question, sides in QUESTIONS.items():
        groups = [{n: m for n, m in methods.items() if m.family in side} for side in sides]
        if all(groups):
            ours, theirs = (best_of(group, task.metric) for group in groups)
            interval = paired_interval(task, truth, decisions[ours], decisions[theirs])
            found[question] = Difference(method=ours, against=theirs, **interval.model_dump())
    return found


def sentences(
    methods: Mapping[str, Scored], found: Mapping[str, Difference], metric: str, rows: int
) -> list[str]:
    best = best_of(methods, metric)
    score = methods[best].test[metric]
    value, low, high = (figure(metric, each) for each in (score.value, score.low, score.high))
    choice = f"Use {best}, the best on validation rows. It" if len(methods) > 1 else best
    said = [
        f"{choice} scores {value} {metrics.title(metric)} on {counted(rows, 'test row')} "
        f"(95% interval {low} to {high})."
    ]
    said += _details(methods[best], metric)
    said += [_answer(question, found[question], methods, metric) for question in found]
    if unmoved := [name for name, method in methods.items() if method.kept_its_start]:
        said.append(
            f"No epoch of {' or '.join(unmoved)} beat the starting point on validation rows, "
            "so the pretrained weights were kept (epoch 0)."
        )
    return said


def _details(best: Scored, metric: str) -> list[str]:
    """What the one score leaves out."""
    shown = {name: figure(name, score.value) for name, score in best.test.items()}
    details = []
    if (threshold := best.rule.get("threshold")) == 1:
        details.append("It never says yes: no threshold kept --min-precision on validation rows.")
    elif threshold:
        details.append(
            f"It says yes above a probability of {threshold:.3g}, chosen on validation rows, for "
            f"{shown['precision']} precision at {shown['recall']} recall."
        )
    if others := [name for name in ALSO_SAID if name in shown and name != metric]:
        scores = ", ".join(f"{metrics.title(name)} {shown[name]}" for name in others)
        details.append(f"Its other test scores: {scores}.")
    if "coverage" in shown:
        details.append(f"Its 90% prediction intervals hold {shown['coverage']} of the test values.")
    return details


def _answer(question: str, gap: Difference, methods: Mapping[str, Scored], metric: str) -> str:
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
