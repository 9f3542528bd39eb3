"""The public functions that train and score. The command line is a thin layer over these."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from topwork.finetune.core.budget import UNLIMITED
from topwork.finetune.core.errors import InputError, first_line, quoted
from topwork.finetune.core.events import collecting_notices
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import StrPath
from topwork.finetune.models.model import Model
from topwork.service import loading, process, registry, run_folder
from topwork.service.evaluation.evaluate import evaluate_model
from topwork.service.experiment import scheduler
from topwork.service.experiment.experiment import Sources, define
from topwork.service.experiment.run import run
from topwork.service.report import terminal
from topwork.service.report.progress import showing_progress
from topwork.service.results import REFIT, Evaluation, Plan, Results


@dataclass(frozen=True, repr=False)
class Run:
    """A finished run."""

    folder: Path
    results: Results

    def __repr__(self) -> str:
        return f"<Run in {self.folder}: {self.verdict[0]}>"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def best(self) -> str:
        return self.results.best

    @property
    def verdict(self) -> list[str]:
        return self.results.verdict

    def load(self, method: str | None = None) -> Model:
        """The model that the run stands for, or the named method's, or the one called "refit"."""
        name, recipe = method or self.results.model, Recipe.from_options(self.results.recipe)
        known = [*self.results.scored, *[REFIT] * bool(self.results.refit)]
        if name not in known:
            raise InputError(f'This run has no model "{name}". It has {quoted(known, len(known))}.')
        path = self.folder / run_folder.MODELS / name
        return loading.load(path, device=recipe.device, precision=recipe.precision)


def compare(
    data: object,
    *,
    out: StrPath | None = None,
    validation: object = None,
    test: object = None,
    unlabelled: object = None,
    against: StrPath | None = None,
    config: StrPath | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Train every method on one split and write a run folder. `options` are those of Recipe."""
    path = _path(out) or run_folder.default_for(data)
    run_folder.check(path, overwrite=overwrite)
    recipe = _recipe(config, options)
    seconds = (recipe.time_limit or math.inf) - process.seconds_spent() - scheduler.SECONDS_TO_EXIT
    sources, budget = Sources(data, validation, test, unlabelled), UNLIMITED.within(hard=seconds)
    with collecting_notices() as notices, showing_progress(quiet=quiet):
        experiment = define(sources, recipe, budget, path, _path(against))
        if not quiet:
            terminal.show_plan(experiment.plan(notices))
        run(experiment, notices, overwrite=overwrite)
    results = run_folder.read_results(path)
    if not quiet:
        terminal.show_results(results, path)
    return Run(path, results)


def fit(data: object, *, method: str, **arguments: Any) -> Run:
    """Like `compare`, with one method."""
    return compare(data, **registry.with_only(method, arguments))


def plan(
    data: object,
    *,
    out: StrPath | None = None,
    validation: object = None,
    test: object = None,
    unlabelled: object = None,
    against: StrPath | None = None,
    config: StrPath | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Plan:
    """The columns' roles and the split that `compare` would use. Nothing is downloaded."""
    if out:
        run_folder.check(Path(out).expanduser(), overwrite=overwrite)
    if against:
        loading.model_folder_of(against)
    with collecting_notices() as notices, showing_progress(quiet=quiet):
        sources, recipe = Sources(data, validation, test, unlabelled), _recipe(config, options)
        planned = define(sources, recipe, UNLIMITED, Path(out or ""), _path(against)).plan(notices)
    if not quiet:
        terminal.show_plan(planned)
    return planned


def evaluate(
    model: Model | StrPath,
    data: object,
    *,
    label: str | Sequence[str] | None = None,
    slice: str | Sequence[str] = (),
    against: StrPath | None = None,
    include_trained: bool = False,
    encoding: str | None = None,
    quiet: bool = False,
) -> Evaluation:
    """Score a model on the labelled rows that it never learnt from.

    `label` names their columns, if not as in training.
    """
    named = Recipe.from_options({"label": label, "slice": slice, "encoding": encoding})
    with collecting_notices() as notices, showing_progress(quiet=quiet):
        return evaluate_model(
            loading.loaded(model),
            data,
            named,
            _path(against),
            notices,
            include_trained=include_trained,
        )


def _path(given: StrPath | None) -> Path | None:
    return Path(given).expanduser() if given else None


def _recipe(config: StrPath | None, options: Mapping[str, object]) -> Recipe:
    """Options given directly win over those in the file."""
    try:
        saved = tomllib.loads(Path(config).read_text(encoding="utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise InputError(
            f"--config {config} cannot be read as TOML ({first_line(error)})."
        ) from None
    recipe = Recipe.from_options({**saved, **options})
    return recipe.model_copy(update={"methods": registry.in_order(recipe.methods)})
