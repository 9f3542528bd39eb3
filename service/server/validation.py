"""A client's options, checked as far as they can be without its data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from topwork.finetune import tasks
from topwork.finetune.core import catalogue, metrics
from topwork.finetune.core.errors import InputError, listed, quoted
from topwork.finetune.core.recipe import Recipe, explain
from topwork.service import registry
from topwork.service.experiment import grid
from topwork.service.server.jobs import Kind, PredictOptions


def to_train(kind: Kind, options: dict[str, Any], allowed: Sequence[str]) -> dict[str, Any]:
    if kind == "fit" and "method" in options:
        options = registry.with_only(str(options.pop("method")), options)
    recipe = Recipe.from_options(options)
    if len(registry.in_order(recipe.methods)) != 1 and kind == "fit":
        raise InputError('A fit job needs one "method" among its options.')
    if (recipe.device, recipe.devices, recipe.track) != ("auto", 1, None):
        raise InputError("The worker chooses the device, and has no tracker. Leave those out.")
    known = sorted({name for task in tasks.KINDS.values() for name in task.METRICS})
    if recipe.metric and metrics.name_of(recipe.metric) not in known:
        raise InputError(f"--metric cannot be {recipe.metric}. Use {listed(known, 20)}.")
    grid.values_of(recipe)
    checked = recipe.model_dump(mode="json", exclude_unset=True)
    named = [each for each in ("backbone", "image_backbone", "tokenizer") if checked.get(each)]
    return checked | {option: _if_allowed(checked[option], allowed) for option in named}


def to_predict(options: Mapping[str, Any]) -> PredictOptions:
    try:
        return PredictOptions.model_validate(options)
    except ValidationError as error:
        raise InputError(explain(error, list(PredictOptions.model_fields))) from None


def _if_allowed(option: str, allowed: Sequence[str]) -> str:
    allowed = [*(entry.name for entry in catalogue.CATALOGUE), *allowed]
    known = {form: _for_a_job(name) for name in allowed for form in (name, _for_a_job(name))}
    # Not catalogue.named_in, which looks whether a client's text is a folder here.
    names = [option] if option in known else [name.strip() for name in option.split(",")]
    if others := [name for name in names if name not in known]:
        raise InputError(
            f"This server does not allow {quoted(others)}. Ask its operator to add --allow, "
            f"or use one of: {listed(allowed, 30)}."
        )
    return ",".join(known[name] for name in names)


def _for_a_job(backbone: str) -> str:
    """A job has another working folder."""
    folder = Path(backbone).expanduser()
    return str(folder.resolve()) if folder.is_dir() else backbone
