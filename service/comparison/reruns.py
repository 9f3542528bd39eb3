"""The comparison again, on other splits, with other seeds, or with fewer rows."""

from pathlib import Path

import numpy as np

from topwork.finetune.data.labelled import Labelled
from topwork.finetune.events import notice, without_notices
from topwork.finetune.recipe import Recipe
from topwork.service.comparison import folder
from topwork.service.comparison.intervals import Graded, paired_interval
from topwork.service.comparison.results import LearningCurve, Repeats
from topwork.service.comparison.runner import Comparison

SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
FEWEST_ROWS = 10


def repeats(first: Comparison, out: Path) -> dict[str, Repeats]:
    """Each repeat changes the split alone, and then the training seed alone."""
    data, recipe = first.data, first.recipe
    splits, seeds = [first.graded], [first.graded]
    for number in range(1, recipe.repeats):
        reseeded = recipe.model_copy(update={"seed": (recipe.seed + number) % 2**32})
        with without_notices():
            other = data.resplit(reseeded)
        if not np.array_equal(other.split.train, data.split.train):
            splits.append(_rerun(first, other, recipe, f"split {number + 1}", out))
        seeds.append(_rerun(first, data, reseeded, f"seed {number + 1}", out))
    if len(splits) < len(seeds):
        notice("The split is given, or is by time, so only the training was repeated.")
    return {
        name: Repeats(
            splits=[each[name].score() for each in splits if name in each],
            seeds=[each[name].score() for each in seeds if name in each],
        )
        for name in (first.graded if recipe.repeats > 1 else ())
    }


def learning_curve(whole: Comparison, best: str, out: Path) -> LearningCurve | None:
    """Each share of the training rows holds the smaller ones. Validation and test stay the same."""
    if not whole.recipe.learning_curve:
        return None
    data, train = whole.data, whole.data.split.train
    more = len(data.split.validation) if data.has_few_rows else 0  # They are trained on too.
    found: dict[int, dict[str, Graded]] = {}
    for share in SHARES:
        fewer = data.with_share(share, whole.recipe.seed)
        if (
            FEWEST_ROWS <= (rows := len(fewer.split.train)) < len(train)
            and rows + more not in found
        ):
            found[rows + more] = _rerun(whole, fewer, whole.recipe, f"{rows + more:,} rows", out)
    half = next(reversed(found.values()), {}).get(best)
    found[len(train) + more] = whole.graded
    return LearningCurve(
        rows=list(found),
        scores={
            name: [each[name].score() if name in each else None for each in found.values()]
            for name in whole.graded
        },
        last_gain=half and paired_interval(whole.graded[best], half),
    )


def _rerun(
    first: Comparison, data: Labelled, recipe: Recipe, name: str, out: Path
) -> dict[str, Graded]:
    again = Comparison(data, recipe, first.hardware)
    with without_notices():
        again.run(out / folder.PROGRESS / name, f"{name}, ", keeps_models=False)
    return again.graded
