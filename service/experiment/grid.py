"""The values that --search asks to try."""

import math
from collections.abc import Collection
from itertools import product

from topwork.finetune.core.errors import InputError, listed, suggestion
from topwork.finetune.core.recipe import Recipe, flag
from topwork.finetune.core.trials import HyperParams
from topwork.finetune.data.examples import Roles
from topwork.service.registry import METHODS, READING, Method, runnable

MAX_COMBINATIONS = 200
SEARCHABLE = sorted({option for method in METHODS.values() for option in method.hyperparameters})


def values_of(recipe: Recipe) -> dict[str, list[int | float]]:
    lists: dict[str, list[int | float]] = {}
    for assignment in recipe.search:
        typed, _, cells = assignment.partition("=")
        name = typed.strip().lstrip("-").lower().replace("-", "_")
        if name not in SEARCHABLE:
            raise InputError(
                f'--search cannot try "{typed}".{suggestion(name, SEARCHABLE)} It takes the '
                f"numbers that train a method: {listed(map(_typed, SEARCHABLE), len(SEARCHABLE))}."
            )
        if not (values := [cell.strip() for cell in cells.split(",") if cell.strip()]):
            raise InputError(f"--search {assignment} has no values. Write {_typed(name)}=A,B,C.")
        checked = (getattr(Recipe.from_options({name: value}), name) for value in values)
        numbers = (each[0] if isinstance(each, tuple) else each for each in checked)
        lists[name] = list(dict.fromkeys([*lists.get(name, []), *numbers]))
    return lists


def check(recipe: Recipe, roles: Roles) -> None:
    lists, methods = values_of(recipe), runnable(recipe.methods, roles).values()
    for name in lists:
        if getattr(recipe, name) != Recipe.model_fields[name].default:
            raise InputError(f"{flag(name)} is both given and searched. Leave one out.")
        if name in READING and READING[name] not in roles.modalities:
            raise InputError(f"--search {_typed(name)} needs a column of {READING[name]}.")
        if not any(name in method.hyperparameters for method in methods):
            users = [each for each, method in METHODS.items() if name in method.hyperparameters]
            raise InputError(
                f"--search {_typed(name)} would change none of this run's methods. "
                f"It is for {listed(users)}."
            )
    if (count := math.prod(map(len, lists.values()))) > MAX_COMBINATIONS:
        raise InputError(
            f"--search makes {count:,} combinations, over the limit of {MAX_COMBINATIONS}. "
            "Give fewer values."
        )


def combinations(recipe: Recipe, options: Collection[str]) -> list[HyperParams]:
    """Of the values for these options. With none, there is one combination, which is empty."""
    lists = {name: values for name, values in values_of(recipe).items() if name in options}
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def bears_on(recipe: Recipe, method: Method) -> bool:
    return not values_of(recipe).keys().isdisjoint(method.hyperparameters)


def first_readings(recipe: Recipe) -> HyperParams:
    """The work that is no method's own reads the rows in the first way that is searched."""
    return combinations(recipe, READING)[0]


def applied(recipe: Recipe, choice: HyperParams) -> Recipe:
    return Recipe.from_options(recipe.model_dump() | choice)


def _typed(option: str) -> str:
    return flag(option).removeprefix("--")
