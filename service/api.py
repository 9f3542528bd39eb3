"""The public functions that train and score. The command line is a thin layer over these."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from topwork.finetune import deadline, team
from topwork.finetune.data import labelled
from topwork.finetune.errors import InputError, first_line, quoted
from topwork.finetune.events import collecting_notices
from topwork.finetune.examples import StrPath
from topwork.finetune.hardware import Hardware
from topwork.finetune.model import Model
from topwork.finetune.recipe import Recipe
from topwork.service import methods
from topwork.service.comparison import evaluation, folder, journal, timetable, tracking
from topwork.service.comparison.results import REFIT, Evaluation, Plan, Results
from topwork.service.comparison.study import Study
from topwork.service.report import terminal, writing
from topwork.service.report.progress import showing_progress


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
        path = self.folder / folder.MODELS / name
        return methods.load(path, device=recipe.device, precision=recipe.precision)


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
    path = _path(out) or folder.default_for(data)
    folder.check(path, overwrite=overwrite)
    recipe = _recipe(config, options)
    seconds = (recipe.time_limit or math.inf) - deadline.spent() - timetable.SECONDS_TO_EXIT
    with deadline.within(seconds), collecting_notices() as notices, showing_progress(quiet=quiet):
        study = _prepare(data, validation, test, unlabelled, recipe)
        planned = study.plan(notices)
        if not quiet:
            terminal.show_plan(planned)
        with folder.drafting(path, overwrite=overwrite) as draft:
            setup = journal.begin(draft, study.identity(), overwrite=overwrite)
            if not (draft / folder.RESULTS).exists():
                with team.of(recipe.devices, study.hardware):
                    study.prepare(_path(against), setup)
                    journal.keep_setup(draft, study.setup)
                    with tracking.tracked(recipe, path, is_resumed=bool(setup)):
                        writing.finish(draft, study.run(draft, notices))
    results = folder.read_results(path)
    if not quiet:
        terminal.show_results(results, path)
    return Run(path, results)


def fit(data: object, *, method: str, **arguments: Any) -> Run:
    """Like `compare`, with one method."""
    return compare(data, **methods.with_only(method, arguments))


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
        folder.check(Path(out).expanduser(), overwrite=overwrite)
    if against:
        methods.model_folder_of(against)
    with collecting_notices() as notices, showing_progress(quiet=quiet):
        planned = _prepare(data, validation, test, unlabelled, _recipe(config, options)).plan(
            notices
        )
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
    quiet: bool = False,
) -> Evaluation:
    """Score a model on the labelled rows that it never learnt from.

    `label` names their columns, if not as in training.
    """
    loaded, named = methods.loaded(model), Recipe.from_options({"label": label, "slice": slice})
    with collecting_notices() as notices, showing_progress(quiet=quiet):
        return evaluation.evaluate(
            loaded, data, named, _path(against), notices, include_trained=include_trained
        )


def _path(given: StrPath | None) -> Path | None:
    return Path(given).expanduser() if given else None


def _prepare(
    data: object, validation: object, test: object, unlabelled: object, recipe: Recipe
) -> Study:
    hardware = Hardware.choose(recipe.device, recipe.precision)
    tracking.check(recipe)
    rows = labelled.prepare(data, recipe, validation=validation, test=test)
    names = methods.to_run(recipe.methods, rows.roles)
    if unlabelled is not None:
        if "distil" not in names:
            raise InputError("--unlabelled is for distil alone. Add it to --methods.")
        rows = rows.with_unlabelled(unlabelled)
    return Study(
        rows, recipe.model_copy(update={"methods": names, "time": rows.roles.time}), hardware
    )


def _recipe(config: StrPath | None, options: Mapping[str, object]) -> Recipe:
    """Options given directly win over those in the file."""
    try:
        saved = tomllib.loads(Path(config).read_text(encoding="utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise InputError(
            f"--config {config} cannot be read as TOML ({first_line(error)})."
        ) from None
    recipe = Recipe.from_options({**saved, **options})
    return recipe.model_copy(update={"methods": methods.in_order(recipe.methods)})
