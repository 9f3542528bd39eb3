"""Settle what a run trains with, before any method does."""

import math

from topwork.finetune import backbones, catalogue, deadline
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.errors import InputError
from topwork.finetune.events import collecting_notices, notice
from topwork.finetune.hardware import Hardware
from topwork.finetune.recipe import Recipe
from topwork.service.comparison import sweeps, timetable
from topwork.service.comparison.results import Setup
from topwork.service.methods import runnable
from topwork.service.planning import backbone_choice
from topwork.service.planning.sizing import Sizer, TooShort
from topwork.service.wording import as_flags

SAFETY = 1.3
"""A limit that is suggested must do on a slower day too."""


class Planner:
    def __init__(self, data: Labelled, recipe: Recipe, hardware: Hardware) -> None:
        self._data, self._recipe, self._hardware = data, recipe, hardware
        self._models = backbone_choice.suited(data, recipe)
        self._options = backbones.options_for(data.roles.modalities, recipe).values()
        methods = runnable(recipe.methods, data.roles).values()
        self.needs_weights = any(method.family != "baseline" for method in methods)

    @property
    def candidates(self) -> list[str]:
        """For each modality, in words. Nothing is downloaded to tell."""
        usual = backbone_choice.for_device(self._models, self._hardware)
        return [
            usual[option].name
            if option in usual
            else " or ".join(catalogue.named_in(getattr(self._recipe, option)))
            for option in self._options
        ]

    def setup(self) -> Setup:
        with collecting_notices() as notices:
            setup = self._with_backbones()
            if self._recipe.time_limit:
                setup = self._sized(setup)
        return setup.model_copy(update={"notices": notices})

    def _with_backbones(self) -> Setup:
        data, hardware = self._data, self._hardware
        setup = Setup(options=sweeps.first_readings(self._recipe))
        setup.options |= backbone_choice.at_hand(self._models, hardware, weights=self.needs_weights)
        for option in self._options:
            if self.needs_weights and catalogue.named_in(getattr(self._recipe, option))[1:]:
                ranking = backbone_choice.rank(data, setup.applied(self._recipe), option, hardware)
                setup.rankings[option], setup.options[option] = ranking, ranking[0].name
        return setup

    def _sized(self, setup: Setup) -> Setup:
        others = {option: [c.name for c in each[1:]] for option, each in setup.rankings.items()}
        recipe = setup.applied(self._recipe)
        try:
            # Measuring must get to its end, to say how much time would do.
            with deadline.without_a_stop():
                sized = Sizer(self._data, recipe, self._models, others, self._hardware).setup()
        except TooShort as short:
            raise too_short(recipe, short.seconds_more) from None
        if sized.options:
            notice(f"To suit the time limit, this run uses {as_flags(sized.options)}.")
        if sized.train_share < 1:
            share = math.floor(1000 * sized.train_share) / 10
            notice(f"The time limit allows for only {share:g}% of the training rows.")
        sized.options, sized.rankings = setup.options | sized.options, setup.rankings
        return sized


def too_short(recipe: Recipe, seconds_more: float) -> InputError:
    needed = math.ceil(SAFETY * timetable.limit_for(recipe, seconds_more))
    return InputError(
        f"--time-limit {recipe.time_limit:g} is too short to read these rows and train any model "
        f"on them. That needs about {needed} seconds here. Give at least that."
    )
