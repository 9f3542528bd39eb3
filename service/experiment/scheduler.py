"""How the time that is left is shared among the methods that are still to run."""

from collections.abc import Mapping
from dataclasses import replace

from topwork.finetune.core.budget import Budget, OutOfTime
from topwork.finetune.core.recipe import Recipe
from topwork.service.experiment.cost_model import MIN_EPOCHS, CostModel
from topwork.service.registry import PRETRAINED, Method

SECONDS_TO_EXIT = 1.0
"""To write the reports and end the process."""
DIAGNOSIS_SHARE, MAX_DIAGNOSIS_SECONDS = 0.08, 60
SHARES_BEFORE_A_REFIT = {False: 1, None: 0.9, True: 0.55, "all": 0.55}
"""For each value of --refit."""
MIN_BASELINE_SHARE, MAX_SHARE_OF_THE_REST = 0.2, 0.7
SECONDS_TO_SAVE, MIN_SECONDS_TO_SCORE = 1.0, 3.0
SAFETY_MARGIN = 1.1
SECONDS_THAT_SHOW_THE_SPEED = 3
"""The first measure is of a moment, in which the machine may have been slow."""
USUAL_EPOCHS = 2


def for_methods(recipe: Recipe, left: float) -> float:
    """Of the seconds that a run has left, those for the comparison itself."""
    left -= min(DIAGNOSIS_SHARE * (recipe.time_limit or 0), MAX_DIAGNOSIS_SECONDS)
    return left * SHARES_BEFORE_A_REFIT[recipe.refit]


def limit_for(recipe: Recipe, seconds_more: float) -> float:
    """The time limit that would give the comparison this much more."""
    share = (1 - DIAGNOSIS_SHARE) * SHARES_BEFORE_A_REFIT[recipe.refit]
    return (recipe.time_limit or 0) + seconds_more / share


class Scheduler:
    def __init__(self, costs: CostModel, budget: Budget) -> None:
        self._costs = replace(costs, seconds_a_row=SAFETY_MARGIN * costs.seconds_a_row)
        self._budget, self._scoring = budget, self._costs.scoring() + SECONDS_TO_SAVE
        self._embedded: set[bool] = set()

    def learn(self, method: Method, scoring_seconds: float) -> None:
        """From a method that has finished."""
        if method.family in PRETRAINED:
            self._embedded.add(self._costs.reads_joined(method))
            self._scoring = SAFETY_MARGIN * scoring_seconds
            if scoring_seconds > SECONDS_THAT_SHOW_THE_SPEED:
                seconds = min(self._costs.seconds_a_row, self._scoring / self._costs.test)
                self._costs = replace(self._costs, seconds_a_row=seconds)

    def to_fit(self, method: Method, later: Mapping[str, Method]) -> Budget:
        """Raise OutOfTime if it is not worth starting."""
        if not self._budget.is_limited:
            return self._budget
        if method.family == "baseline":
            seconds, others = self._for_baselines(later)
            return self._budget.within(
                soft=seconds / (1.2 + others), hard=2 * seconds / (2 + others)
            )
        own = self._budget.left - self._scoring
        if own < self._embedding(method) + self._costs.epochs(method, MIN_EPOCHS):
            raise OutOfTime
        if method.epoch_cost:
            own = self._share_of_training(own, method, later)
        return self._budget.within(soft=own)

    def to_score(self, method: Method, later: Mapping[str, Method]) -> Budget:
        """A nearest-neighbour search of the test rows can outlast all the other baselines."""
        if not (self._budget.is_limited and later and method.family == "baseline"):
            return self._budget
        seconds, others = self._for_baselines(later)
        return self._budget.within(hard=max(2 * seconds / (2 + others), MIN_SECONDS_TO_SCORE))

    def _for_baselines(self, later: Mapping[str, Method]) -> tuple[float, int]:
        """The seconds that they have between them, and how many are to come after this one."""
        left, least, owed = self._budget.left, 0.0, 0.0
        if pretrained := [each for each in later.values() if each.family != "baseline"]:
            frozen = sum(not each.epoch_cost for each in pretrained)
            least = self._embedding(pretrained[0]) + self._scoring
            owed = least + self._scoring * max(0, frozen - 1)
        # Their own share never costs the run its first pretrained method.
        share = min(MIN_BASELINE_SHARE * left, MAX_SHARE_OF_THE_REST * (left - least))
        seconds = left if least > left else max(left - owed, share)
        return seconds, len(later) - len(pretrained)

    def _embedding(self, method: Method) -> float:
        is_done = self._costs.reads_joined(method) in self._embedded
        return 0.0 if is_done or method.family == "untrained" else self._costs.embedding()

    def _share_of_training(self, own: float, method: Method, later: Mapping[str, Method]) -> float:
        """Its usual epochs come first, since one method finished says more than two begun."""
        others, epochs = [each for each in later.values() if each.epoch_cost], self._costs.epochs
        usual = self._embedding(method) + epochs(method, USUAL_EPOCHS)
        while others and own - usual < sum(self._scoring + epochs(each, 1) for each in others):
            others.pop()
        share = method.epoch_cost / sum(each.epoch_cost for each in (method, *others))
        return min(own, max(usual, share * (own - self._scoring * len(others))))
