"""Settle what a run trains with, and load it, so that a fault stops the run before any training."""

import math
from dataclasses import replace
from typing import NamedTuple

from topwork.finetune.backbones.hardware import keep_fewer_kernels
from topwork.finetune.core.budget import Budget, OutOfTime
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.events import collecting_notices, notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.training.context import FitContext
from topwork.service.evaluation.reference_model import ReferenceModel
from topwork.service.experiment import backbone_choice, grid, scheduler
from topwork.service.experiment.experiment import Experiment
from topwork.service.experiment.ranking import MAX_WINDOWS, Ranker
from topwork.service.experiment.sizing import Fallback, Sizer, TooShort
from topwork.service.experiment.training import context_for
from topwork.service.registry import READING, runnable
from topwork.service.results import Setup
from topwork.service.wording import as_flags

SAFETY_MARGIN = 1.3
"""A limit that is suggested must do on a slower day too."""
FAR_BEHIND = 1.25
"""A backbone with this many times the best one's loss costs more than dropping rows does."""


class Prepared(NamedTuple):
    setup: Setup
    dataset: Dataset
    """Under a time limit, it may have fewer training rows than the experiment's."""
    context: FitContext
    reference: ReferenceModel | None


def set_up(experiment: Experiment, saved: Setup | None) -> Prepared:
    dataset, recipe, hardware = experiment.dataset, experiment.recipe, experiment.hardware
    keep_fewer_kernels()
    try:
        reference = None
        if path := experiment.against:
            given, roles, left_out = dataset.test_as_given, dataset.roles, dataset.trained_on
            reference = ReferenceModel.of(
                path, given, roles, dataset.task, hardware, (), left_out, experiment.budget
            )
        setup = saved or _setup(experiment)
        for text in saved.notices if saved else ():
            notice(text)
        if setup.train_share < 1:
            dataset = dataset.with_share(setup.train_share, recipe.seed)
        context = context_for(dataset, setup.applied(recipe), hardware, experiment.budget)
        _load(dataset, context)
    except OutOfTime:
        raise ran_out_of_time(recipe, experiment.budget) from None
    return Prepared(setup, dataset, context, reference)


def ran_out_of_time(recipe: Recipe, budget: Budget) -> InputError:
    """The plan said that it would not, so only a guess at the time needed is left."""
    return _too_short(recipe, max(recipe.time_limit or 0, -budget.left))


def _setup(experiment: Experiment) -> Setup:
    with collecting_notices() as notices:
        setup = with_backbones(experiment)
        if experiment.recipe.time_limit:
            setup = _sized(experiment, setup)
        is_searched = "windows" in grid.values_of(experiment.recipe)
        if setup.options.get("windows") == MAX_WINDOWS and not is_searched:
            notice(f"Long texts are read in up to {MAX_WINDOWS} windows, which beat truncating.")
    return setup.model_copy(update={"notices": notices})


def with_backbones(experiment: Experiment) -> Setup:
    """The backbones, and how much of a long text they read."""
    dataset, recipe = experiment.dataset, experiment.recipe
    candidates = backbone_choice.candidates(dataset, recipe, experiment.catalogue)
    setup = Setup(options=grid.first_readings(recipe))
    setup.options |= {option: candidates[option][0] for option in experiment.catalogue}
    if not experiment.needs_weights:
        return setup
    ranker = Ranker(experiment)
    for option, names in candidates.items():
        if ranking := ranker.backbones(option, names, setup.applied(recipe)):
            setup.rankings[option], setup.options[option] = ranking, ranking[0].name
    recipe = setup.applied(recipe)
    is_open = "text" in dataset.roles.modalities and not (recipe.windows or recipe.max_tokens)
    if is_open and (windows := ranker.windows(recipe)) > 1:
        setup.options["windows"] = windows
    return setup


def _sized(experiment: Experiment, setup: Setup) -> Setup:
    recipe = setup.applied(experiment.recipe)
    fallbacks = [Fallback({"windows": 1})] * (recipe.windows != experiment.recipe.windows)
    fallbacks += [
        Fallback({option: each.name}, (each.loss or 0) > FAR_BEHIND * (first.loss or math.inf))
        for option, (first, *others) in setup.rankings.items()
        for each in others
    ]
    try:
        sized = Sizer(replace(experiment, recipe=recipe), fallbacks).setup()
    except TooShort as short:
        raise _too_short(recipe, short.seconds_more) from None
    if sized.options:
        notice(f"To suit the time limit, this run uses {as_flags(sized.options)}.")
    if sized.train_share < 1:
        share = math.floor(1000 * sized.train_share) / 10
        notice(f"The time limit allows for only {share:g}% of the training rows.")
    sized.options, sized.rankings = setup.options | sized.options, setup.rankings
    return sized


def _load(dataset: Dataset, context: FitContext) -> None:
    recipe = context.recipe
    families = {method.family for method in runnable(recipe.methods, dataset.roles).values()}
    if "baseline" in families:
        context.features.raw(context.split)
    needs_weights = bool(families - {"baseline"})
    for params in grid.combinations(recipe, [*READING, "top_blocks", "student_blocks"]):
        features = replace(context, recipe=grid.applied(recipe, params)).features
        # Under a time limit the backbones have been tried, and there may be no time to use them.
        if needs_weights and not context.budget.is_limited:
            features.pretrained(context.split, joined=bool(families - {"baseline", "frozen"}))
        for modality in features.backbones.names if needs_weights else ():
            features.backbones.top_blocks(modality)
            if "distilled" in families:
                features.backbones.student_blocks(modality)


def _too_short(recipe: Recipe, seconds_more: float) -> InputError:
    needed = math.ceil(SAFETY_MARGIN * scheduler.limit_for(recipe, seconds_more))
    return InputError(
        f"--time-limit {recipe.time_limit:g} is too short to read these rows and train any model "
        f"on them. That needs about {needed} seconds here. Give at least that."
    )
