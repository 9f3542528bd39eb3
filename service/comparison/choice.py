"""Which of several methods is best, by their decisions on the same held-out rows."""

from collections.abc import Callable, Mapping

import numpy as np

from topwork.finetune import metrics
from topwork.service.comparison.intervals import Graded, paired_interval
from topwork.service.comparison.results import Difference, Scored
from topwork.service.comparison.verdict import QUESTIONS

FAVOURITES = ("svm", "probe", "full", "lora", "top", "linear", "trees", "mlp", "knn")
"""The methods that are likeliest to be best on few rows, in order."""


def by_score(held_out: Mapping[str, Graded]) -> str:
    """Methods come cheapest first, and the first wins a tie."""

    def merit(name: str) -> float:
        graded = held_out[name]
        return metrics.sign(graded.task.metric) * float(f"{graded.score():.9g}")

    return max(held_out, key=merit)


def beyond_luck(held_out: Mapping[str, Graded]) -> str:
    """On few rows the top score is mostly luck, so the favourite stands unless clearly beaten."""
    best, *challengers = sorted(held_out, key=lambda name: (*FAVOURITES, name).index(name))
    for name in challengers:
        # The validation rows come first, and only the cross-validated methods have more.
        shared = np.arange(min(len(held_out[each].groups) for each in (name, best)))
        if paired_interval(held_out[name].take(shared), held_out[best].take(shared)).low > 0:
            best = name
    return best


def differences(
    methods: Mapping[str, Scored],
    graded: Mapping[str, Graded],
    best_of: Callable[[list[str]], str],
) -> dict[str, Difference]:
    """On the test rows, between the best of each side of each of the verdict's questions."""
    found = {}
    for name, question in QUESTIONS.items():
        groups = [[n for n, m in methods.items() if m.family in side] for side in question.sides]
        if all(groups):
            ours, theirs = map(best_of, groups)
            interval = paired_interval(graded[ours], graded[theirs])
            found[name] = Difference(method=ours, against=theirs, **interval.model_dump())
    return found
