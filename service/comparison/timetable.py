"""How the time that is left is shared among the methods that are still to run."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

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
SECONDS_TO_SAVE, LEAST_SECONDS_TO_SCORE = 1.0, 3.0
CAUTION = 1.1
SECONDS_THAT_SHOW_THE_PACE = 3
"""The first measure is of a moment, in which the machine may have been slow."""
LEAST_EPOCHS, USUAL_EPOCHS = 0.25, 2

Limits = AbstractContextManager[None]


def for_methods(recipe: Recipe, left: float) -> float:
    """Of the seconds that a run has left, those for the comparison itself."""
    left -= min(DIAGNOSIS_SHARE * (recipe.time_limit or 0), MOST_DIAGNOSIS_SECONDS)
    return left * (SHARE_BEFORE_A_REFIT if recipe.refit else 1)


def limit_for(recipe: Recipe, seconds_more: float) -> float:
    """The time limit that would give the comparison this much more."""
    share = (1 - DIAGNOSIS_SHARE) * (SHARE_BEFORE_A_REFIT if recipe.refit else 1)
    return (recipe.time_limit or 0) + seconds_more / share


class Timetable:
    """Time is reckoned in passes of a row through the frozen backbones."""

    def __init__(self, seconds_a_row: float, split: Split, has_pairs: bool) -> None:
        self._pace, self._has_pairs = CAUTION * seconds_a_row, has_pairs
        self._train, self._validation, self._test = map(len, split)
        self._scoring = self._pace * self._test + SECONDS_TO_SAVE
        self._embedded: set[bool] = set()

    def learn(self, method: Method, scoring_seconds: float) -> None:
        """From a method that has finished."""
        if method.family in PRETRAINED:
            self._embedded.add(self._reads_joined(method))
            self._scoring = CAUTION * scoring_seconds
            if scoring_seconds > SECONDS_THAT_SHOW_THE_PACE:
                self._pace = min(self._pace, self._scoring / self._test)

    def allowance(self, method: Method, later: Mapping[str, Method]) -> Limits:
        """On a method's fitting. Raise OutOfTime if it is not worth starting."""
        if not deadline.is_set():
            return nullcontext()
        if method.family == "baseline":
            seconds, others = self._for_baselines(later)
            return deadline.within(2 * seconds / (2 + others), wrap_up=seconds / (1.2 + others))
        own = deadline.left() - self._scoring
        if own < self._embedding(method) + self._epochs(method, LEAST_EPOCHS):
            raise deadline.OutOfTime
        if method.epoch_cost:
            own = self._share_of_training(own, method, later)
        return deadline.wrapping_up(own)

    def allowance_to_score(self, method: Method, later: Mapping[str, Method]) -> Limits:
        """knn can take longer over the test rows than all the rest take to train."""
        if not (deadline.is_set() and later and method.family == "baseline"):
            return nullcontext()
        seconds, others = self._for_baselines(later)
        return deadline.within(max(2 * seconds / (2 + others), LEAST_SECONDS_TO_SCORE))

    def _for_baselines(self, later: Mapping[str, Method]) -> tuple[float, int]:
        """The seconds that they have between them, and how many are to come after this one."""
        left, owed = deadline.left(), 0.0
        if pretrained := [each for each in later.values() if each.family != "baseline"]:
            frozen = sum(not each.epoch_cost for each in pretrained)
            owed = self._embedding(pretrained[0]) + self._scoring * max(1, frozen)
        seconds = left if owed > left else max(left - owed, LEAST_BASELINE_SHARE * left)
        return seconds, len(later) - len(pretrained)

    def _embedding(self, method: Method) -> float:
        is_owed = method.family != "untrained" and self._reads_joined(method) not in self._embedded
        return is_owed * self._pace * (self._train + self._validation)

    def _reads_joined(self, method: Method) -> bool:
        return self._has_pairs and method.family == "fine-tuned"

    def _share_of_training(self, own: float, method: Method, later: Mapping[str, Method]) -> float:
        """Its usual epochs come first, since one method finished says more than two begun."""
        others = [each for each in later.values() if each.epoch_cost]
        usual = self._embedding(method) + self._epochs(method, USUAL_EPOCHS)
        while others and own - usual < sum(self._scoring + self._epochs(m, 1) for m in others):
            others.pop()
        share = method.epoch_cost / sum(each.epoch_cost for each in (method, *others))
        return min(own, max(usual, share * (own - self._scoring * len(others))))

    def _epochs(self, method: Method, count: float) -> float:
        """With one check on the validation rows."""
        checks = self._validation if method.epoch_cost else 0
        return self._pace * (count * method.epoch_cost * self._train + checks)
