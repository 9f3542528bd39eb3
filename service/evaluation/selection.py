"""Model selection: which of several methods is best, by their predictions on held-out rows."""

from collections.abc import Callable, Mapping

import numpy as np

from topwork.finetune.core import metrics
from topwork.service.evaluation.intervals import Predictions, paired_interval
from topwork.service.evaluation.verdict import QUESTIONS
from topwork.service.registry import METHODS
from topwork.service.results import Difference, Scored


def by_score(held_out: Mapping[str, Predictions]) -> str:
    """Methods come cheapest first, and the first wins a tie."""

    def goodness(name: str) -> float:
        return metrics.sign(held_out[name].task.metric) * float(f"{held_out[name].score():.9g}")

    return max(held_out, key=goodness)


def on_few_rows(held_out: Mapping[str, Predictions]) -> str:
    """The top score is then mostly luck, so the likeliest method stands unless clearly beaten."""
    best, *challengers = sorted(held_out, key=lambda name: METHODS[name].few_rows_rank)
    for name in challengers:
        # The validation rows come first, and only the cross-validated methods have more.
        shared = np.arange(min(len(held_out[each].groups) for each in (name, best)))
        if paired_interval(held_out[name].take(shared), held_out[best].take(shared)).low > 0:
            best = name
    return best


def differences(
    scored: Mapping[str, Scored],
    on_test: Callable[[str], Predictions],
    best_of: Callable[[list[str]], str],
) -> dict[str, Difference]:
    """For each of the verdict's questions, between the best method of each side."""
    found = {}
    for name, question in QUESTIONS.items():
        sides = [[n for n, m in scored.items() if m.family in side] for side in question.sides]
        if all(sides):
            ours, theirs = map(best_of, sides)
            interval = paired_interval(on_test(ours), on_test(theirs))
            found[name] = Difference(method=ours, against=theirs, **interval.model_dump())
    return found
