"""Which of several methods is best, by their decisions on the same held-out rows."""

from collections.abc import Mapping

import numpy as np

from topwork.finetune import metrics
from topwork.service.comparison.intervals import Graded, paired_interval

FAVOURITES = ("probe", "svm", "full", "lora", "top", "linear", "trees", "mlp", "knn")
"""The methods that are likeliest to be best on few rows, in order."""


def by_score(held_out: Mapping[str, Graded]) -> str:
    """Methods come cheapest first, and the first wins a tie."""

    def merit(name: str) -> float:
        graded = held_out[name]
        return metrics.sign(graded.task.metric) * float(f"{graded.score():.9g}")

    return max(held_out, key=merit)


def beyond_luck(held_out: Mapping[str, Graded]) -> str:
    """On few rows the top score is mostly luck, so the favourite stands unless clearly beaten."""
    favourite = next(name for name in (*FAVOURITES, *held_out) if name in held_out)

    def least_gain(name: str) -> float:
        # The validation rows come first, and only the cross-validated methods have more.
        shared = np.arange(min(len(held_out[each].groups) for each in (name, favourite)))
        return paired_interval(held_out[name].take(shared), held_out[favourite].take(shared)).low

    gains = {favourite: 0.0} | {name: least_gain(name) for name in held_out if name != favourite}
    return max(gains, key=gains.__getitem__)
