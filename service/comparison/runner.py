"""Train each method on one split, and score its saved model."""

import gc
import shutil
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune import model_folder
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.data.summary import Summary
from topwork.finetune.errors import Diverged, InputError, first_line
from topwork.finetune.events import Event, emit, notice
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.hardware import Hardware
from topwork.finetune.model import Model
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.service.batch.writers import write_table
from topwork.service.comparison import folder
from topwork.service.comparison.intervals import Graded, score_intervals
from topwork.service.comparison.results import Failed, Scored
from topwork.service.methods import BUILDERS, METHODS


@dataclass(frozen=True)
class Started(Event):
    method: str


@dataclass(frozen=True)
class Finished(Event):
    method: str
    result: Scored | Failed
    metric: str


class Comparison:
    def __init__(self, data: Labelled, recipe: Recipe, hardware: Hardware) -> None:
        self.data, self.recipe, self.hardware = data, recipe, hardware
        # Methods are never handed the test rows, so these cannot sway any choice.
        train, validation, test = data.split
        self.seen = data.examples.take(np.concatenate([train, validation]))
        places = np.arange(len(self.seen))
        self.split = Split(places[: len(train)], places[len(train) :], places[:0])
        self.features = Features(self.seen, data.roles, recipe, hardware)
        self.test = data.examples.take(test)
        self.validation_truth = data.task.truth(data.examples.take(validation))
        runnable = (METHODS[n] for n in recipe.methods if not METHODS[n].obstacle(data.roles))
        self.families = {method.family for method in runnable}
        self.graded: dict[str, Graded] = {}
        self.outputs: dict[str, Tensor] = {}
        """Each model's, on the test rows."""

    @cached_property
    def summary(self) -> Summary:
        return Summary.of(self.seen, self.data.roles)

    def load_what_is_needed(self) -> None:
        """Download and check everything now, so that a fault stops the run before any training."""
        if self.families - {"baseline"}:
            self.features.pretrained(self.split, joined="fine-tuned" in self.families)
            for modality in self.features.backbone_names:
                self.features.top_blocks(modality)
        if "baseline" in self.families:
            self.features.raw(self.split)

    def run(self, out: Path, round_name: str = "") -> dict[str, Scored | Failed]:
        methods: dict[str, Scored | Failed] = {}
        for name in self.recipe.methods:
            emit(Started(round_name + name))
            methods[name] = self._attempt(name, out)
            emit(Finished(name, methods[name], self.data.task.metric))
            gc.collect()  # The optimiser's state sits in reference cycles.
        return methods

    def grade(self, task: Task, outputs: Tensor) -> Graded:
        return Graded(task, task.truth(self.test), task.decide(outputs), self.test.fact("cluster"))

    @cached_property
    def _features_in_fp32(self) -> Features:
        hardware = replace(self.hardware, precision="fp32")
        return Features(self.seen, self.data.roles, self.recipe, hardware)

    def _attempt(self, name: str, out: Path) -> Scored | Failed:
        if obstacle := METHODS[name].obstacle(self.data.roles):
            return Failed(error=obstacle, skipped=True)
        try:
            try:
                return self._train_and_score(name, self.features, out)
            except Diverged:
                if self.hardware.precision == "fp32":
                    raise
                notice(f"{name} diverged in {self.hardware.precision}, and was run again in fp32.")
                return self._train_and_score(name, self._features_in_fp32, out)
        except Exception as error:  # noqa: BLE001 - One method's failure must not cost the others.
            shutil.rmtree(out / folder.MODELS / name, ignore_errors=True)
            kind = "" if isinstance(error, Diverged | InputError) else f"{type(error).__name__}: "
            return Failed(error=kind + first_line(error), diverged=isinstance(error, Diverged))

    def _train_and_score(self, name: str, features: Features, out: Path) -> Scored:
        hardware, task = features.hardware, self.data.task
        devices = [0] if hardware.is_cuda else []
        with features.cache.timing() as clock, torch.random.fork_rng(devices):
            torch.manual_seed(self.recipe.seed)
            fitted = METHODS[name].fit(features, self.split, task, self.recipe)
        if not fitted.outputs.isfinite().all():
            raise Diverged(f"its outputs are not finite numbers in {hardware.precision}")
        if fitted.needs_calibration:
            task = task.calibrated(fitted.outputs, self.validation_truth)
        task = task.with_rule(fitted.outputs, self.validation_truth)

        model_path = f"{folder.MODELS}/{name}"
        predictions_path = f"{folder.PREDICTIONS}/{name}.parquet"
        parts = fitted.preprocessor, fitted.network, task, self.summary
        model_folder.save(Model(name, self.data.roles, *parts, hardware), out / model_path)
        seconds = self._predict_test_rows(name, out / model_path, hardware, out / predictions_path)
        return Scored(
            family=METHODS[name].family,
            validation=task.scores(fitted.outputs, self.validation_truth),
            test=score_intervals(self.graded[name]),
            fit_seconds=round(clock.seconds, 3),
            predict_seconds=round(seconds, 4),
            size_bytes=sum(file.stat().st_size for file in (out / model_path).rglob("*.*")),
            precision=hardware.precision if fitted.network.encoder else "fp32",
            model=model_path,
            predictions=predictions_path,
            rule=task.rule,
            search=asdict(fitted.search) if fitted.search else None,
            history=asdict(fitted.history) if fitted.history else None,
        )

    def _predict_test_rows(self, name: str, saved: Path, hardware: Hardware, file: Path) -> float:
        """Score what users will get: the model as it loads from disk."""
        model = model_folder.load(saved, BUILDERS, hardware)
        started = time.perf_counter()
        outputs = model.outputs(self.test)
        seconds = time.perf_counter() - started
        self.outputs[name] = outputs.values
        self.graded[name] = self.grade(model.task, outputs.values)
        table = model.tabulate(outputs, probabilities=True)
        facts = self.test.facts
        labels = pa.array(model.task.spelt(self.test.fact("label")), facts["label"].type)
        own = {"source": facts["source"], "place": facts["place"], "weight": facts["weight"]}
        for place, column in enumerate((own | {"label": labels}).items()):
            table = table.add_column(place, *column)
        write_table(table, file)
        return seconds
