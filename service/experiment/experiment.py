"""What a run is asked to do, checked as far as it can be with nothing downloaded."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.budget import Budget
from topwork.finetune.core.catalogue import Entry
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.features import preparation
from topwork.finetune.features.dataset import Dataset
from topwork.service import registry
from topwork.service.evaluation import slices
from topwork.service.evaluation.class_scores import as_set
from topwork.service.experiment import backbone_choice, grid, tracking
from topwork.service.results import MAX_ROWS_OF_A_RARE_NAME, Data, Plan, RowCounts, Target

MAX_TERMS, MAX_VALUES_OF_TERMS = 5_000, 2**28
"""Of --degree: in a row, and in all the rows, which must fit in memory."""


@dataclass(frozen=True)
class Sources:
    """Each is a path, or an object in memory."""

    data: object
    validation: object = None
    test: object = None
    unlabelled: object = None


@dataclass(frozen=True)
class Experiment:
    dataset: Dataset
    recipe: Recipe
    hardware: Hardware
    budget: Budget
    folder: Path
    against: Path | None
    slices: slices.Slices
    catalogue: dict[str, list[Entry]]
    """For each backbone option that the user left out, the small models for it."""

    @cached_property
    def needs_weights(self) -> bool:
        methods = registry.runnable(self.recipe.methods, self.dataset.roles).values()
        return any(method.family != "baseline" for method in methods)

    def plan(self, notices: list[str]) -> Plan:
        dataset, task, recipe = self.dataset, self.dataset.task, self.recipe
        sizes = {part: len(rows) for part, rows in dataset.split._asdict().items()}
        names = backbone_choice.candidates(dataset, recipe, self.catalogue).values()
        return Plan(
            task=Target(
                kind=task.kind,
                classes=task.classes,
                labels=list(dataset.roles.labels),
                positive=task.positive_class,
                rare=_rare_labels(dataset),
            ),
            rows=RowCounts(**sizes, left_out=dataset.left_out, trained_on=dataset.trained_on),
            few_rows=dataset.has_few_rows,
            metric=task.metric,
            data=Data(
                name=dataset.examples.name,
                held_out={str(source.parts[0]): source.name for source in dataset.sources[1:]},
                fingerprint=dataset.fingerprint,
                columns=dataset.roles.described(),
            ),
            seed=recipe.seed,
            backbone=" and ".join(map(" or ".join, names)) if self.needs_weights else None,
            device=self.hardware.device.type,
            precision=self.hardware.precision,
            recipe=recipe.model_dump(mode="json"),
            notices=notices,
        )


def define(
    sources: Sources, recipe: Recipe, budget: Budget, folder: Path, against: Path | None
) -> Experiment:
    """Read and split the rows, and settle which methods run."""
    hardware = Hardware.choose(recipe.device, recipe.precision)
    tracking.check(recipe)
    if recipe.time_limit and (recipe.repeats > 1 or recipe.learning_curve or recipe.folds):
        raise InputError(
            "--time-limit cannot go with --repeats, --folds or --learning-curve, whose runs "
            "compare only if each is trained to its end. Leave one out."
        )
    dataset = preparation.prepare(
        sources.data, recipe, validation=sources.validation, test=sources.test
    )
    if recipe.folds and (obstacle := obstacle_to_folds(dataset, recipe)):
        raise InputError(f"--folds tests every row, so it cannot go with {obstacle}.")
    names = registry.to_run(recipe.methods, dataset.roles)
    if sources.unlabelled is not None:
        students = [name for name, method in registry.METHODS.items() if method.teacher]
        if set(students).isdisjoint(names):
            raise InputError(f"--unlabelled is for {students[0]} alone. Add it to --methods.")
        dataset = dataset.with_unlabelled(sources.unlabelled, recipe.encoding)
    if against and dataset.is_tested_on_seen_rows:
        raise InputError("--against needs test rows that training lacks. Give other ones.")
    recipe = recipe.model_copy(update={"methods": names, "time": dataset.roles.time})
    grid.check(recipe, dataset.roles)
    _check_degree(recipe, dataset)
    if recipe.refit is True and dataset.has_few_rows:
        notice("--refit adds nothing here: with few rows, every model learns them all.")
        recipe = recipe.model_copy(update={"refit": False})
    catalogue = backbone_choice.suited(dataset, recipe)
    sliced = slices.of(dataset.test_as_given, recipe.slice, dataset.roles)
    return Experiment(dataset, recipe, hardware, budget, folder, against, sliced, catalogue)


def obstacle_to_folds(dataset: Dataset, recipe: Recipe) -> str | None:
    if dataset.examples.is_held_out.any():
        return "a given test or validation set. Put all the rows in one table, or leave it out"
    if dataset.roles.time:
        remedy = "Leave one out" if recipe.time else "Leave it out, or add --random-split"
        return f'a split by "{dataset.roles.time}". {remedy}'
    return "--test-share. Leave one out" if recipe.test_share else None


def _check_degree(recipe: Recipe, dataset: Dataset) -> None:
    degree = int(max(grid.values_of(recipe).get("degree", [recipe.degree])))
    numbers = sum(kind == "number" for kind in dataset.roles.inputs.values())
    terms = math.comb(numbers + degree, degree) - 1
    if degree > 1 and not numbers:
        raise InputError("--degree needs a column of numbers. Leave it out.")
    limit = min(MAX_TERMS, MAX_VALUES_OF_TERMS // len(dataset.examples))
    if degree > 1 and terms > limit:
        raise InputError(
            f"--degree {degree} makes {terms:,} terms of {numbers:,} numbers, over the limit of "
            f"{limit:,} for these rows. Lower it, or choose fewer columns with --input."
        )


def _rare_labels(dataset: Dataset) -> list[str]:
    labels = dataset.task.canonical(dataset.examples.labels) if dataset.task.classes else ()
    counts = Counter(name for label in labels for name in as_set(label))
    return sorted(name for name, rows in counts.items() if rows <= MAX_ROWS_OF_A_RARE_NAME)
