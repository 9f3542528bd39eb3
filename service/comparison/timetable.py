"""How the time that is left is shared among the methods that are still to run."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from topwork.finetune import deadline
from topwork.finetune.examples import Split
from topwork.finetune.recipe import Recipe
from topwork.service.comparison.results import PRETRAINED
from topwork.service.methods import Method

SECONDS_TO_EXIT = 1.0
"""To write the reports and end the process."""
DIAGNOSIS_SHARE, MOST_DIAGNOSIS_SECONDS = 0.08, 60
SHARE_BEFORE_A_REFIT = 0.55
LEAST_BASELINE_SHARE = 0.2
SECONDS_TO_SAVE = 1.0
CAUTION = 1.1
LEAST_EPOCHS, USUAL_EPOCHS = 0.25, 2


def for_methods(recipe: Recipe, left: float) -> float:
    """Of the seconds that a run has left, those for the comparison itself."""
    left -= min(DIAGNOSIS_SHARE * (recipe.time_limit or 0), MOST_DIAGNOSIS_SECONDS)
    return left * (SHARE_BEFORE_A_REFIT if recipe.refit else 1)


class Timetable:
    """Time is reckoned in passes of a row through the frozen backbones."""

    def __init__(self, seconds_a_row: float, split: Split) -> None:
        self._pace = CAUTION * seconds_a_row
        self._train, self._validation, self._test = map(len, split)
        self._embedding = self._pace * (self._train + self._validation)
        self._scoring = self._pace * self._test + SECONDS_TO_SAVE

    def learn(self, method: Method, scoring_seconds: float) -> None:
        """From a method that has finished."""
        if method.family in PRETRAINED:
            self._embedding, self._scoring = 0.0, CAUTION * scoring_seconds

    def allowance(
        self, method: Method, later: Mapping[str, Method]
    ) -> AbstractContextManager[None]:
        """The limits on a method's fitting. Raise OutOfTime if it is not worth starting."""
        left = deadline.left()
        if not deadline.is_set():
            return deadline.within(left)
        if method.family == "baseline":
            return self._for_baseline(left, later)
        own = left - self._scoring
        if own < self._embedding + self._epochs(method, LEAST_EPOCHS):
            raise deadline.OutOfTime
        if method.epoch_cost:
            own = self._share_of_training(own, method, later)
        return deadline.wrapping_up(own)

    def _for_baseline(
        self, left: float, later: Mapping[str, Method]
    ) -> AbstractContextManager[None]:
        pretrained = [each for each in later.values() if each.family != "baseline"]
        frozen = sum(not each.epoch_cost for each in pretrained)
        owed = self._embedding + self._scoring * max(1, frozen) if pretrained else 0
        own = left if owed > left else max(left - owed, LEAST_BASELINE_SHARE * left)
        return deadline.within(own, wrap_up=own * (0.5 if later else 0.8))

    def _share_of_training(self, own: float, method: Method, later: Mapping[str, Method]) -> float:
        """Its usual epochs come first, since one method finished says more than two begun."""
        others = [each for each in later.values() if each.epoch_cost]
        usual = self._embedding + self._epochs(method, USUAL_EPOCHS)
        while others and own - usual < sum(self._scoring + self._epochs(m, 1) for m in others):
            others.pop()
        share = method.epoch_cost / sum(each.epoch_cost for each in (method, *others))
        return min(own, max(usual, share * (own - self._scoring * len(others))))

    def _epochs(self, method: Method, count: float) -> float:
        """With one check on the validation rows."""
        checks = self._validation if method.epoch_cost else 0
        return self._pace * (count * method.epoch_cost * self._train + checks)
