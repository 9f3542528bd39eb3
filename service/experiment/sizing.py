"""Fit a run to its time limit: a larger backbone or image if it allows, and less if it must."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from topwork.finetune.backbones.vision import DINOV2_SIDE, MAX_ENLARGEMENT
from topwork.finetune.core.catalogue import ENTRIES
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.events import notice
from topwork.finetune.core.trials import HyperParams
from topwork.finetune.encoding.pixels import typical_side
from topwork.service.experiment import scheduler
from topwork.service.experiment.cost_model import MIN_EPOCHS, CostModel
from topwork.service.experiment.experiment import Experiment
from topwork.service.experiment.profiler import Pace, Profiler
from topwork.service.registry import runnable
from topwork.service.results import Setup

PLANNED_SHARE = 0.75
"""Of the time left, for passing over rows. The rest is for the solvers, and for misjudging."""
MIN_SOLVING_SECONDS = 2
LARGE_SIDE = 224
SMALLER = ((0.8, 128), (0.6, 64))
"""Each a share of the images' side, and a limit on tokens."""
MIN_SAVING = 0.15
AMPLE_ROWS_OF_AN_OUTPUT, AMPLE_ROWS = 200, 2_000
"""A backbone is worth dropping rows for only if half are left, or this many."""


class TooShort(Exception):
    def __init__(self, seconds_more: float) -> None:
        self.seconds_more = seconds_more


class Step(NamedTuple):
    options: HyperParams
    cost: float
    """What it is expected to multiply the time of a row by."""


class Fallback(NamedTuple):
    options: HyperParams
    is_last_resort: bool = False
    """If so, training on a sample of the rows is tried first."""


class Sizer:
    def __init__(self, experiment: Experiment, fallbacks: Sequence[Fallback]) -> None:
        """`fallbacks` are the choices that were ranked lower, best first."""
        data, recipe = experiment.dataset, experiment.recipe
        self._data, self._recipe, self._models = data, recipe, experiment.catalogue
        self._budget, self._fallbacks = experiment.budget, fallbacks
        self._profiler = Profiler(data, recipe, experiment.hardware)
        methods = runnable(recipe.methods, data.roles).values()
        self._pretrained = [method for method in methods if method.family != "baseline"]
        self._baselines = len(methods) - len(self._pretrained)
        self._raw = self._profiler.raw() if self._baselines else 0.0
        ample = max(AMPLE_ROWS, AMPLE_ROWS_OF_AN_OUTPUT * data.task.width)
        self._least_share = min(1 / 2, ample / len(data.split.train))

    def setup(self) -> Setup:
        options, seconds = self._sized() if self._pretrained else ({}, 0.0)
        share, least = self._share_that_fits(seconds), self._least_share
        if share < least and self._baselines and self._pretrained:
            share = self._share_that_fits(0.0)  # The baselines will have to do.
        if share < least:
            raise TooShort(self._shortfall(0.0 if self._baselines else seconds, least))
        return Setup(options=options, train_share=min(1, share), seconds_a_row=seconds)

    def _sized(self) -> tuple[HyperParams, float]:
        options: HyperParams = {}
        pace = usual = self._profiler.backbones(self._recipe)
        tuned = not self._data.has_few_rows  # Few rows gain less from tuning than from size.
        for step in self._larger(usual):
            if not self._fits(step.cost * pace.seconds, tuned=tuned):
                break
            tried = self._tried(options | step.options)
            if not (tried and self._fits(tried.seconds, tuned=tuned)):
                break
            options, pace = options | step.options, tried
        for less, is_last_resort in () if options else self._smaller(usual):
            if self._fits(pace.seconds, tuned=False):
                break
            if is_last_resort and self._share_that_fits(pace.seconds) >= self._least_share:
                continue
            tried = self._tried(options | less)
            if tried and tried.seconds < (1 - MIN_SAVING) * pace.seconds:
                options, pace = options | less, tried
        if "image_size" in options and pace.image_side:
            options["image_size"] = pace.image_side  # In whole patches.
        return options, pace.seconds

    def _larger(self, pace: Pace) -> Iterator[Step]:
        if pace.image_side == DINOV2_SIDE and not self._recipe.image_size:
            images = self._data.examples.table.select(self._data.roles.modalities["image"])
            if MAX_ENLARGEMENT * typical_side(images.take(self._data.split.train)) > LARGE_SIDE:
                yield Step({"image_size": LARGE_SIDE}, (LARGE_SIDE / DINOV2_SIDE) ** 2)
        ranked_lower = [each.options for each in self._fallbacks]
        for option in self._models:
            entry = ENTRIES[getattr(self._recipe, option)]
            if entry.larger and {option: entry.larger} not in ranked_lower:
                yield Step({option: entry.larger}, ENTRIES[entry.larger].cost / entry.cost)

    def _smaller(self, pace: Pace) -> Iterator[Fallback]:
        yield from self._fallbacks
        for share, tokens in SMALLER:
            if pace.image_side and not self._recipe.image_size:
                yield Fallback({"image_size": round(share * pace.image_side)})
            if "text" in self._data.roles.modalities and not self._recipe.max_tokens:
                yield Fallback({"max_tokens": tokens})

    def _tried(self, options: HyperParams) -> Pace | None:
        try:
            return self._profiler.backbones(self._recipe.model_copy(update=options))
        except InputError as error:
            for option in self._models.keys() & options:
                notice(f"Skipped {options[option]}: {error}")
            return None

    def _fits(self, seconds: float, *, tuned: bool) -> bool:
        """Whether the frozen methods fit, and if `tuned`, an epoch of the cheapest fine-tuning."""
        costs = CostModel.of(self._data, seconds)
        frozen = [method for method in self._pretrained if not method.epoch_cost]
        trained = [method for method in self._pretrained if method.epoch_cost]
        more = costs.scoring() * (len(frozen) - 1)
        if trained and (tuned or not frozen):
            more += costs.scoring() + costs.epochs(trained[0], 1)
            more += costs.embedding() * bool(frozen and costs.reads_joined(trained[0]))
        return self._needed(seconds, 1) + more <= self._available()

    def _needed(self, seconds: float, share: float) -> float:
        """To encode and embed the rows, and to score the baselines and one pretrained method."""
        raw, costs = (CostModel.of(self._data, each, share) for each in (self._raw, seconds))
        training = costs.epochs(self._pretrained[0], MIN_EPOCHS) if self._pretrained else 0
        baselines = raw.embedding() + self._baselines * raw.scoring()
        return baselines + costs.embedding() + training + costs.scoring()

    def _share_that_fits(self, seconds: float) -> float:
        fixed = self._needed(seconds, 0)
        return (self._available() - fixed) / (self._needed(seconds, 1) - fixed)

    def _shortfall(self, seconds: float, share: float) -> float:
        return (self._needed(seconds, share) - self._available()) / PLANNED_SHARE

    def _available(self) -> float:
        left = scheduler.for_methods(self._recipe, self._budget.left)
        return min(PLANNED_SHARE * left, left - MIN_SOLVING_SECONDS)
