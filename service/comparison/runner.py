"""Train each method on one split, and score its saved model."""

import gc
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from torch import Tensor

from topwork.finetune import deadline, metrics, model_folder
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.data.summary import Summary
from topwork.finetune.errors import Diverged, InputError, TeamBroken, first_line, is_disk_full
from topwork.finetune.events import Finished, Resumed, Started, collecting_notices, emit, notice
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.hardware import Hardware
from topwork.finetune.model import Model
from topwork.finetune.pipeline import on_truncation
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training import checkpoints, memory
from topwork.service.batch.writers import write_table
from topwork.service.comparison import choice, folder, sweeps
from topwork.service.comparison.intervals import Graded, score_intervals
from topwork.service.comparison.journal import Done, Journal
from topwork.service.comparison.results import Failed, Scored, Tried
from topwork.service.comparison.timetable import Timetable
from topwork.service.comparison.tuning import Formula, Tuner, Validated
from topwork.service.methods import BUILDERS, METHODS, READING, Method, runnable
from topwork.service.wording import duration, figure

SHARE_BEFORE_RETRAINING = 0.45


class Comparison:
    def __init__(
        self, data: Labelled, recipe: Recipe, hardware: Hardware, seconds_a_row: float = 0.0
    ) -> None:
        self.data, self.recipe, self.hardware = data, recipe, hardware
        self.tuner = Tuner(data, recipe, hardware)
        self.seen, self.split, self.features = (
            self.tuner.seen,
            self.tuner.split,
            self.tuner.features,
        )
        self.test = data.examples.take(data.split.test)
        self.validation_truth = self.tuner.truth.take(self.split.validation)
        self.formulas: dict[str, Formula] = {}
        self.held_out: dict[str, Graded] = {}
        self.graded: dict[str, Graded] = {}
        self.outputs: dict[str, Tensor] = {}
        """Each model's, on the test rows."""
        self._timetable = Timetable(seconds_a_row, data.split, self.features.has_pairs)

    @cached_property
    def summary(self) -> Summary:
        return Summary.of(self.seen, self.data.roles)

    def load_what_is_needed(self) -> None:
        """Download and check everything now, so that a fault stops the run before any training."""
        families = {m.family for m in runnable(self.recipe.methods, self.data.roles).values()}
        if "baseline" in families:
            self.features.raw(self.split)
        # Under a time limit the backbones have been tried, and there may be no time to use them.
        if families - {"baseline"}:
            for options in sweeps.combinations(
                self.recipe, [*READING, "top_blocks", "student_blocks"]
            ):
                features = self.features.under(sweeps.applied(self.recipe, options))
                if not deadline.is_set():
                    features.pretrained(self.split, joined=bool(families - {"baseline", "frozen"}))
                for modality in features.shelf.names:
                    features.shelf.top_blocks(modality)
                    if "distilled" in families:
                        features.shelf.student_blocks(modality)

    def run(
        self, out: Path, round_name: str = "", *, keeps_models: bool = True
    ) -> dict[str, Scored | Failed]:
        methods: dict[str, Scored | Failed] = {}
        queue, journal = list(self.recipe.methods), Journal(out, keeps_models)
        while queue:
            name = queue.pop(0)
            emit(Started(round_name + name))
            if done := journal.recall(name, self.data.task, self.hardware):
                emit(Resumed("kept from the earlier try"))
            later = runnable(queue, self.data.roles)
            outcome = done or self._attempt(name, later, journal)
            result = methods[name] = (
                outcome if isinstance(outcome, Failed) else self._take(name, outcome)
            )
            result.family = METHODS[name].family
            emit(_finished(result, self.data.task.metric))
            has_no_room = isinstance(result, Failed) and result.out_of_memory
            if name == "full" and has_no_room and "lora" not in methods:
                notice("full does not fit in memory, so lora runs in its place.")
                queue.insert(0, "lora")
            if name != "full" or "distil" not in queue:
                journal.forget_checkpoints(name)
            if name == "top":
                self.features.forget_frozen_outputs()
            if "epochs" in METHODS[name].options:
                gc.collect()  # The optimiser's state sits in reference cycles.
        journal.keep_only(methods)
        return methods

    def best_of(self, names: Iterable[str]) -> str:
        rule = choice.beyond_luck if self.data.has_few_rows else choice.by_score
        return rule({name: self.held_out[name] for name in names})

    def features_of(self, names: Iterable[str]) -> Features:
        """As the best of these methods read the rows."""
        return self.features.under(self.formulas[self.best_of(names)].recipe)

    def grade(self, task: Task, outputs: Tensor) -> Graded:
        return Graded(task, task.truth(self.test), task.decide(outputs), self.test.fact("cluster"))

    def _take(self, name: str, done: Done) -> Scored:
        for text in done.notices:
            notice(text)
        task, truth = done.task, self.tuner.truth.take(done.held_out)
        groups = self.seen.fact("cluster")[done.held_out]
        self.held_out[name] = Graded(task, truth, task.decide(done.held_out_outputs), groups)
        self.formulas[name], self.outputs[name] = done.formula, done.test_outputs
        self.graded[name] = self.grade(task, done.test_outputs)
        return done.scored

    def _attempt(self, name: str, later: Mapping[str, Method], journal: Journal) -> Done | Failed:
        if obstacle := METHODS[name].obstacle(self.data.roles):
            return Failed(error=obstacle, skipped=True)
        model = journal.out / folder.MODELS / name
        with recording_failure(model) as failures, collecting_notices() as notices:
            try:
                done = self._train_and_score(name, later, self.hardware, journal)
            except Diverged:
                if self.hardware.precision == "fp32":
                    raise
                notice(f"{name} diverged in {self.hardware.precision}, and was run again in fp32.")
                shutil.rmtree(model, ignore_errors=True)
                exact = replace(self.hardware, precision="fp32")
                done = self._train_and_score(name, later, exact, journal)
            journal.keep(name, done._replace(notices=notices))
            return done
        return failures[0]

    def _train_and_score(
        self, name: str, later: Mapping[str, Method], hardware: Hardware, journal: Journal
    ) -> Done:
        method, out = METHODS[name], journal.out
        with (
            self._timetable.allowance(method, later),
            self.features.cache.timing() as clock,
            checkpoints.kept_in(journal.checkpoints(name)) as keeper,
        ):
            validated, tried, final = self._train(method, later, hardware)
        task, truth, fitted = (
            self.data.task,
            self.tuner.truth.take(validated.rows),
            validated.fitted,
        )
        if fitted.needs_calibration:
            task = task.calibrated(validated.outputs, truth)
        task = task.with_rule(validated.outputs, truth)

        model = Model(
            name, self.data.roles, final.preprocessor, final.network, task, self.summary, hardware
        )
        started = time.perf_counter()
        with self._timetable.allowance_to_score(method, later):
            outputs, seconds = self.save_and_predict(model, name, out)
        self._timetable.learn(method, time.perf_counter() - started)
        is_folded = len(validated.rows) > len(self.split.validation)
        is_searched = sweeps.bears_on(self.recipe, method)
        is_search_cut = is_searched and any(t.fault in ("no time", "cut short") for t in tried)
        scored = Scored(
            family=method.family,
            validation=task.scores(fitted.outputs, self.validation_truth),
            cross_validation=task.scores(validated.outputs, truth) if is_folded else None,
            test=score_intervals(self.grade(task, outputs)),
            fit_seconds=round(clock.seconds + keeper.earlier_seconds, 3),
            predict_seconds=round(seconds, 4),
            size_bytes=sum(f.stat().st_size for f in (out / folder.MODELS / name).rglob("*.*")),
            precision=hardware.precision if fitted.network.encoder else "fp32",
            model=f"{folder.MODELS}/{name}",
            predictions=f"{folder.PREDICTIONS}/{name}.parquet",
            rule=task.rule,
            search=asdict(fitted.search) if fitted.search else None,
            history=asdict(fitted.history) if fitted.history else None,
            sweep=tried if is_searched or any(each.seconds for each in tried[1:]) else [],
            cut_short=fitted.is_cut_short or final.is_cut_short or is_search_cut,
        )
        return Done(scored, validated.formula, task, validated.rows, validated.outputs, outputs)

    def _train(
        self, method: Method, later: Mapping[str, Method], hardware: Hardware
    ) -> tuple[Validated, list[Tried], Fitted]:
        """With few rows, the model that is kept learns from the validation rows too."""
        if self.data.has_few_rows:
            with deadline.wrapping_up(SHARE_BEFORE_RETRAINING * deadline.left()):
                validated, tried = self.tuner.tune(method, hardware)
            return validated, tried, self.tuner.retrain(method, validated.formula)
        is_last = method.family == "fine-tuned" and not later
        has_spare = is_last and deadline.is_set() and not self.recipe.learning_rate
        validated, tried = self.tuner.tune(method, hardware, may_use_spare_time=has_spare)
        return validated, tried, validated.fitted

    def save_and_predict(self, model: Model, name: str, out: Path) -> tuple[Tensor, float]:
        """Score what users will get: the model as it loads from disk. Return the seconds too."""
        model_folder.save(model, out / folder.MODELS / name)
        model = model_folder.load(out / folder.MODELS / name, BUILDERS, model.hardware)
        started = time.perf_counter()
        outputs = model.outputs(self.test)
        seconds = time.perf_counter() - started
        if outputs.truncated and model.network.encoder:
            notice(on_truncation(len(outputs.truncated), len(self.test), "test text"))
        table = model.tabulate(outputs, probabilities=True)
        facts = self.test.facts
        labels = pa.array(model.task.spelt(self.test.fact("label")), facts["label"].type)
        own = {"source": facts["source"], "place": facts["place"], "weight": facts["weight"]}
        for place, column in enumerate((own | {"label": labels}).items()):
            table = table.add_column(place, *column)
        write_table(table, out / folder.PREDICTIONS / f"{name}.parquet")
        return outputs.values, seconds


def _finished(result: Scored | Failed, metric: str) -> Finished:
    if isinstance(result, Failed):
        return Finished(None if result.skipped else f"failed: {result.error}", True, {})
    figures = {f"test_{name}": each.value for name, each in result.test.items()}
    rows = "cross-validated" if result.cross_validation else "validation"
    score = f"{figure(metric, result.held_out[metric])} {rows} {metrics.title(metric)}"
    return Finished(f"{score}, {duration(result.fit_seconds)}", False, figures)


@contextmanager
def recording_failure(model: Path) -> Iterator[list[Failed]]:
    """Yield a list, which holds the reason afterwards if no model could be made."""
    failures: list[Failed] = []
    try:
        yield failures
    except deadline.OutOfTime:
        failures.append(
            Failed(
                error="it could not finish inside the time limit", skipped=True, out_of_time=True
            )
        )
    except Exception as error:
        if isinstance(error, TeamBroken) or is_disk_full(error):  # The next would meet it too.
            raise
        kind = "" if isinstance(error, Diverged | InputError) else f"{type(error).__name__}: "
        failures.append(
            Failed(
                error=kind + first_line(error),
                diverged=isinstance(error, Diverged),
                out_of_memory=memory.ran_out(error),
            )
        )
    if failures:
        shutil.rmtree(model, ignore_errors=True)
