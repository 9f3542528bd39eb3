"""What a run scores without the columns that may give its label away."""

from dataclasses import replace
from pathlib import Path

from topwork.finetune.events import without_notices
from topwork.service.comparison import folder
from topwork.service.comparison.results import PRETRAINED, Leak, Scored
from topwork.service.comparison.runner import Comparison
from topwork.service.methods import METHODS, in_order, runnable


def without_leaks(whole: Comparison, out: Path) -> Leak | None:
    """The run's quick methods are compared again, since another may now be the best."""
    if not (columns := whole.data.giveaways):
        return None
    inputs = {name: kind for name, kind in whole.data.roles.inputs.items() if name not in columns}
    if not inputs:
        return Leak(columns=columns)
    roles = replace(whole.data.roles, inputs=inputs)
    options = {
        "methods": tuple(runnable(_quick(whole.recipe.methods), roles)) or ("linear",),
        "image_backbone": whole.features.shelf.names.get("image"),
        "search": (),
    }
    data, recipe = replace(whole.data, roles=roles), whole.recipe.model_copy(update=options)
    again = Comparison(data, recipe, whole.hardware)
    with without_notices():
        methods = again.run(
            out / folder.PROGRESS / "ablation", "without leaks, ", keeps_models=False
        )
    if not (scored := {name: each for name, each in methods.items() if isinstance(each, Scored)}):
        return Leak(columns=columns)
    best = again.best_of(scored)
    return Leak(columns=columns, method=best, score=scored[best].test[data.task.metric])


def _quick(names: tuple[str, ...]) -> tuple[str, ...]:
    """probe stands in for those that train a backbone."""
    is_pretrained = any(METHODS[name].family in PRETRAINED for name in names)
    return in_order([*(n for n in names if not METHODS[n].epoch_cost), *["probe"] * is_pretrained])
