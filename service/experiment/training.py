"""Train each method on one split, and score its saved model."""

import gc
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow as pa
from torch import Tensor

from topwork.finetune.backbones.hardware import Hardware, is_out_of_memory
from topwork.finetune.core import metrics
from topwork.finetune.core.budget import UNLIMITED, Budget, OutOfTime
from topwork.finetune.core.errors import (
    TO_USE_LESS_MEMORY,
    Diverged,
    InputError,
    first_line,
    is_fatal,
)
from topwork.finetune.core.events import (
    Finished,
    Resumed,
    Started,
    collecting_notices,
    emit,
    notice,
)
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import LabelledExamples
from topwork.finetune.data.writers import write_table
from topwork.finetune.encoding.tokens import TextPreprocessor
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.features.features import Features, Sharing
from topwork.finetune.models import model_folder
from topwork.finetune.models.model import Model
from topwork.finetune.models.pipeline import on_truncation
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.service import loading, run_folder
from topwork.service.evaluation.comparison import Comparison, Trained
from topwork.service.evaluation.intervals import Predictions, score_intervals
from topwork.service.experiment import grid, tuning
from topwork.service.experiment.cost_model import CostModel
from topwork.service.experiment.cross_validation import cross_validate_contenders
from topwork.service.experiment.journal import Journal
from topwork.service.experiment.scheduler import Scheduler
from topwork.service.experiment.tuning import Validated
from topwork.service.registry import METHODS, Method, runnable
from topwork.service.results import Failed, Scored, Tried
from topwork.service.wording import duration, figure

SHARE_BEFORE_RETRAINING = 0.45


def context_for(
    dataset: Dataset, recipe: Recipe, hardware: Hardware, budget: Budget = UNLIMITED
) -> FitContext:
    methods = [METHODS[name] for name in recipe.methods]
    sharing = Sharing(
        frozen_blocks=any(each.caches_frozen_blocks for each in methods),
        teacher=any(each.teacher for each in methods),
        intermediates=any(each.reads_intermediates for each in methods),
    )
    task, roles = dataset.task, dataset.roles
    shared = Features(dataset.seen, roles, recipe, hardware, dataset.unlabelled, sharing)
    return FitContext(
        shared, task.targets_of(dataset.seen), dataset.seen_split, task, recipe, hardware, budget
    )


def train_methods(
    dataset: Dataset, context: FitContext, journal: Journal, seconds_a_row: float = 0.0
) -> Comparison:
    """Cheapest first. One that fails is recorded, and one that the journal has is not run again."""
    comparison, queue = Comparison(dataset, context), list(context.recipe.methods)
    scheduler = Scheduler(CostModel.of(dataset, seconds_a_row), context.budget)
    while queue:
        name, later = queue.pop(0), runnable(queue, dataset.roles)
        method = METHODS[name]
        emit(Started(journal.prefix + name))
        if outcome := journal.recall(name, dataset.task, context.hardware):
            emit(Resumed("kept from the earlier try"))
        result = _record(
            comparison, name, outcome or _attempt(name, later, comparison, scheduler, journal)
        )
        emit(_finished(result, dataset.task.metric))
        has_no_room = isinstance(result, Failed) and result.out_of_memory
        if has_no_room and method.fallback and method.fallback not in comparison.methods:
            notice(f"{name} does not fit in memory, so {method.fallback} runs in its place.")
            queue.insert(0, method.fallback)
        if not any(each.teacher == name for each in later.values()):
            journal.forget_checkpoints(name)
        if method.caches_frozen_blocks:
            context.shared.forget_frozen_outputs()
        if "epochs" in method.hyperparameters:
            gc.collect()  # The optimiser's state sits in reference cycles.
    journal.keep_only(comparison.methods)
    cross_validate_contenders(comparison, journal)
    return comparison


def save_and_predict(
    model: Model, name: str, test: LabelledExamples, out: Path, budget: Budget
) -> tuple[Tensor, float]:
    """Score what users will get: the model as it loads from disk. Return the seconds too."""
    model_folder.save(model, out / run_folder.MODELS / name)
    model = loading.load_on(out / run_folder.MODELS / name, model.hardware)
    started = time.perf_counter()
    outputs = model.outputs(test, budget)
    seconds = time.perf_counter() - started
    if outputs.truncated and isinstance(model.preprocessor.parts["text"], TextPreprocessor):
        notice(on_truncation(len(outputs.truncated), len(test), "test text"))
    labels = pa.array(model.task.canonical(test.labels), test.label_column.type)
    own = {"source": test.sources, "place": test.places, "weight": test.weights, "label": labels}
    answers = model.tabulate(outputs, probabilities=True)
    table = pa.table([*own.values(), *answers.columns], [*own, *answers.column_names])
    write_table(table, out / run_folder.PREDICTIONS / f"{name}.parquet")
    return outputs.values, seconds


@contextmanager
def recording_failure(model: Path) -> Iterator[list[Failed]]:
    """Yield a list, which holds the reason afterwards if no model could be made."""
    failures: list[Failed] = []
    try:
        yield failures
    except OutOfTime:
        reason = "it could not finish inside the time limit"
        failures.append(Failed(error=reason, skipped=True, out_of_time=True))
    except Exception as error:
        if is_fatal(error):
            raise
        kind = "" if isinstance(error, Diverged | InputError) else f"{type(error).__name__}: "
        reason = kind + first_line(error)
        if has_no_room := is_out_of_memory(error):
            reason = f"it ran out of memory. {TO_USE_LESS_MEMORY}"
        has_diverged = isinstance(error, Diverged)
        failures.append(Failed(error=reason, diverged=has_diverged, out_of_memory=has_no_room))
    if failures:
        shutil.rmtree(model, ignore_errors=True)


def _record(comparison: Comparison, name: str, outcome: Trained | Failed) -> Scored | Failed:
    if isinstance(outcome, Trained):
        comparison.trained[name] = outcome
        for text in outcome.notices:
            notice(text)
    result = comparison.methods[name] = outcome.scored if isinstance(outcome, Trained) else outcome
    result.family = METHODS[name].family
    return result


def _attempt(
    name: str,
    later: Mapping[str, Method],
    comparison: Comparison,
    scheduler: Scheduler,
    journal: Journal,
) -> Trained | Failed:
    """One that diverges in mixed precision is tried again in fp32."""
    dataset, context, method = comparison.dataset, comparison.context, METHODS[name]
    if obstacle := method.obstacle(dataset.roles):
        return Failed(error=obstacle, skipped=True)

    def train_and_score(hardware: Hardware) -> Trained:
        checkpointer, budget = journal.checkpointer(name), scheduler.to_fit(method, later)
        own = replace(context, hardware=hardware, budget=budget, checkpointer=checkpointer)
        with context.shared.cache.timing() as clock:
            validated, tried, final = _train(method, dataset, own, is_last=not later)
        started = time.perf_counter()
        scoring = replace(own, budget=scheduler.to_score(method, later))
        trained = _calibrate_and_test(name, validated, tried, final, dataset, scoring, journal.out)
        scheduler.learn(method, time.perf_counter() - started)
        trained.scored.fit_seconds = round(clock.seconds + checkpointer.earlier_seconds, 3)
        return trained

    model = journal.out / run_folder.MODELS / name
    with recording_failure(model) as failures, collecting_notices() as notices:
        try:
            trained = train_and_score(context.hardware)
        except Diverged:
            if (precision := context.hardware.precision) == "fp32":
                raise
            notice(f"{name} diverged in {precision}, and was run again in fp32.")
            shutil.rmtree(model, ignore_errors=True)
            trained = train_and_score(replace(context.hardware, precision="fp32"))
        journal.keep(name, trained._replace(notices=notices))
        return trained
    return failures[0]


def _train(
    method: Method, dataset: Dataset, context: FitContext, *, is_last: bool
) -> tuple[Validated, list[Tried], Fitted]:
    """With few rows, the model that is kept learns from the validation rows too."""
    if dataset.has_few_rows:
        budget = context.budget.within(soft=SHARE_BEFORE_RETRAINING * context.budget.left)
        validated, tried = tuning.tune(method, dataset, replace(context, budget=budget))
        everything = tuning.on_all(dataset.seen, validated.config, dataset, context)
        return validated, tried, tuning.fit_again(method, validated.config, everything)
    is_open = method.family == "fine-tuned" and not context.recipe.learning_rate
    has_spare = is_last and is_open and context.budget.is_limited
    validated, tried = tuning.tune(method, dataset, context, may_use_spare_time=has_spare)
    return validated, tried, validated.fitted


def _calibrate_and_test(
    name: str,
    validated: Validated,
    tried: list[Tried],
    final: Fitted,
    dataset: Dataset,
    context: FitContext,
    out: Path,
) -> Trained:
    """Calibrate on the held-out rows, save, and predict the test rows."""
    fitted, targets = validated.fitted, context.targets
    truth, validation = targets.take(validated.rows), targets.take(context.split.validation)
    task = dataset.task
    task = task.calibrated(validated.outputs, truth) if fitted.needs_calibration else task
    task = task.with_rule(validated.outputs, truth)
    parts = final.preprocessor, final.network, task, dataset.profile, context.hardware
    model = Model(name, dataset.roles, *parts)
    outputs, seconds = save_and_predict(model, name, dataset.test, out, context.budget)

    is_folded = len(validated.rows) > len(context.split.validation)
    is_searched = grid.bears_on(context.recipe, METHODS[name])
    is_search_cut = is_searched and any(t.fault in ("no time", "cut short") for t in tried)
    scored = Scored(
        family=METHODS[name].family,
        validation=task.scores(fitted.outputs, validation),
        cross_validation=task.scores(validated.outputs, truth) if is_folded else None,
        test=score_intervals(Predictions.of(task, dataset.test, outputs)),
        fit_seconds=0,
        predict_seconds=round(seconds, 4),
        size_bytes=sum(f.stat().st_size for f in (out / run_folder.MODELS / name).rglob("*.*")),
        precision=context.hardware.precision if fitted.network.encoder else "fp32",
        model=f"{run_folder.MODELS}/{name}",
        predictions=f"{run_folder.PREDICTIONS}/{name}.parquet",
        rule=task.rule,
        search=asdict(fitted.search) if fitted.search else None,
        history=asdict(fitted.history) if fitted.history else None,
        sweep=tried if is_searched or any(each.seconds for each in tried[1:]) else [],
        cut_short=fitted.is_cut_short or final.is_cut_short or is_search_cut,
    )
    return Trained(scored, validated.config, task, validated.rows, validated.outputs, outputs)


def _finished(result: Scored | Failed, metric: str) -> Finished:
    if isinstance(result, Failed):
        return Finished(None if result.skipped else f"failed: {result.error}", True, {})
    figures = {f"test_{name}": each.value for name, each in result.test.items()}
    rows = "cross-validated" if result.cross_validation else "validation"
    score = f"{figure(metric, result.held_out[metric])} {rows} {metrics.title(metric)}"
    return Finished(f"{score}, {duration(result.fit_seconds)}", False, figures)
