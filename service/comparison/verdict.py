"""Which method is best, and what pretraining and fine-tuning bought, in plain sentences."""

from collections.abc import Mapping

import numpy as np

from topwork.finetune.tasks import Task
from topwork.service.comparison.intervals import paired_interval
from topwork.service.comparison.results import Difference, Family, Scored
from topwork.service.report.wording import duration, metric_name, percent, points

# What is being valued: the families that have it, and those that they are measured against.
QUESTIONS: dict[str, tuple[list[Family], list[Family]]] = {
    "pretraining": (["frozen", "fine-tuned"], ["baseline"]),
    "fine-tuning": (["fine-tuned"], ["frozen"]),
}
OPPONENTS = {"pretraining": "the best baseline", "fine-tuning": "the best on frozen features"}


def best_of(methods: Mapping[str, Scored], metric: str) -> str:
    """By validation score alone. Methods come cheapest first, and the first wins a tie."""
    return max(methods, key=lambda name: round(methods[name].validation[metric], 9))


def differences(
    methods: Mapping[str, Scored],
    task: Task,
    targets: np.ndarray,
    decisions: Mapping[str, np.ndarray],
) -> dict[str, Difference]:
    found = {}
    for question, sides in QUESTIONS.items():
        groups = [{n: m for n, m in methods.items() if m.family in side} for side in sides]
        if all(groups):
            ours, theirs = (best_of(group, task.metric) for group in groups)
            interval = paired_interval(task, targets, decisions[ours], decisions[theirs])
            found[question] = Difference(method=ours, against=theirs, **interval.model_dump())
    return found


def sentences(
    methods: Mapping[str, Scored], found: Mapping[str, Difference], metric: str, rows: int
) -> list[str]:
    best = best_of(methods, metric)
    score = methods[best].test[metric]
    choice = f"Use {best}, the best on validation rows. It" if len(methods) > 1 else best
    said = [
        f"{choice} scores {percent(score.value)} {metric_name(metric)} on {rows:,} test "
        f"row{'s' * (rows != 1)} (95% interval {percent(score.low)} to {percent(score.high)})."
    ]
    said += [_answer(question, found[question], methods) for question in found]
    if unmoved := [name for name, method in methods.items() if method.kept_its_start]:
        said.append(
            f"No epoch of {' or '.join(unmoved)} beat the starting point on validation rows, "
            "so the probe's weights were kept (epoch 0)."
        )
    return said


def _answer(question: str, gap: Difference, methods: Mapping[str, Scored]) -> str:
    ours, theirs = (duration(methods[name].fit_seconds) for name in (gap.method, gap.against))
    pair = f"{gap.method} against {gap.against}, {OPPONENTS[question]}"
    cost = f"Training took {ours} against {theirs}."
    if gap.low > 0:
        return (
            f"{question.capitalize()} gained {points(gap.value)} points "
            f"(95% interval {points(gap.low)} to {points(gap.high)}): {pair}. {cost}"
        )
    if gap.high < 0:
        return (
            f"{question.capitalize()} lost {points(-gap.value)} points "
            f"(95% interval {points(-gap.high)} to {points(-gap.low)}): {pair}. {cost}"
        )
    return (
        f"The test cannot tell whether {question} helped: {pair}, differs by "
        f"{100 * gap.value:+.1f} points. A gain of up to {points(gap.high)} points is still "
        f"plausible, as is a loss of {points(-gap.low)}. {cost}"
    )
