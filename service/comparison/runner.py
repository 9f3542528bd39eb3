"""Train each method on one split, score its saved model, and write the run."""

import gc
import platform
import shutil
import time
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from topwork.finetune import model_folder
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.errors import Diverged, InputError, NothingTrained, first_line
from topwork.finetune.events import Event, emit, notice
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.hardware import Hardware
from topwork.finetune.model import Model
from topwork.finetune.recipe import Recipe
from topwork.service.batch.writers import write_table
from topwork.service.comparison import folder, verdict
from topwork.service.comparison.intervals import score_intervals
from topwork.service.comparison.results import (
    Data,
    Failed,
    Plan,
    Results,
    RowCounts,
    Scored,
    Target,
)
from topwork.service.methods import BUILDERS, METHODS

LIBRARIES = ("topwork", "torch", "transformers", "timm", "accelerate", "tokenizers", "numpy")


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
        self._seen = data.examples.take(np.concatenate([train, validation]))
        places = np.arange(len(self._seen))
        self._split = Split(places[: len(train)], places[len(train) :], places[:0])
        self._test = data.examples.take(test)
        self._test_truth = data.task.truth(self._test)
        self._validation_truth = data.task.truth(data.examples.take(validation))
        self._features = {hardware: Features(self._seen, data.roles, recipe, hardware)}
        self._families = {
            METHODS[name].family
            for name in recipe.methods
            if not METHODS[name].obstacle(data.roles)
        }
        self._decisions: dict[str, np.ndarray] = {}

    def load_what_is_needed(self) -> None:
        """Download and check everything now, so that a fault stops the run before any training."""
        features = self._features[self.hardware]
        if self._families - {"baseline"}:
            features.pretrained(self._split, joined="fine-tuned" in self._families)
            for modality in features.backbone_names:
                features.top_blocks(modality)
        if "baseline" in self._families:
            features.raw(self._split)

    def plan(self, notices: list[str]) -> Plan:
        data, recipe = self.data, self.recipe
        backbone = " and ".join(self._features[self.hardware].backbone_names.values())
        sizes = {part: len(rows) for part, rows in data.split._asdict().items()}
        return Plan(
            task=Target(
                kind=data.task.kind,
                classes=data.task.classes,
                labels=list(data.roles.labels),
                positive=data.task.positive_class,
            ),
            rows=RowCounts(**sizes, left_out=data.left_out),
            metric=data.task.metric,
            data=Data(
                name=data.examples.name,
                fingerprint=data.fingerprint,
                columns=data.roles.described(),
            ),
            seed=recipe.seed,
            backbone=backbone if self._families - {"baseline"} else None,
            device=self.hardware.device.type,
            precision=self.hardware.precision,
            recipe=recipe.model_dump(mode="json"),
            notices=notices,
        )

    def run(self, out: Path, notices: list[str]) -> Results:
        methods: dict[str, Scored | Failed] = {}
        for name in self.recipe.methods:
            emit(Started(name))
            methods[name] = self._attempt(name, out)
            emit(Finished(name, methods[name], self.data.task.metric))
            gc.collect()  # The optimiser's state sits in reference cycles.
        scored = {name: result for name, result in methods.items() if isinstance(result, Scored)}
        if not scored:
            reasons = [f"{n}: {m.error}" for n, m in methods.items() if isinstance(m, Failed)]
            raise NothingTrained(f"No method gave a model. {'; '.join(reasons)}.")

        task = self.data.task
        differences = verdict.differences(scored, task, self._test_truth, self._decisions)
        results = Results(
            **self.plan(notices).model_dump(),
            best=verdict.best_of(scored, task.metric),
            verdict=verdict.sentences(scored, differences, task.metric, len(self._test)),
            differences=differences,
            methods=methods,
            versions={"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
        )
        write_table(self._split_table(), out / folder.SPLIT)
        (out / folder.RESULTS).write_text(results.model_dump_json(indent=2), encoding="utf-8")
        return results

    def _attempt(self, name: str, out: Path) -> Scored | Failed:
        if obstacle := METHODS[name].obstacle(self.data.roles):
            return Failed(error=obstacle, skipped=True)
        try:
            try:
                return self._train_and_score(name, self.hardware, out)
            except Diverged:
                if self.hardware.precision == "fp32":
                    raise
                notice(f"{name} diverged in {self.hardware.precision}, and was run again in fp32.")
                return self._train_and_score(name, replace(self.hardware, precision="fp32"), out)
        except Exception as error:  # noqa: BLE001 - One method's failure must not cost the others.
            shutil.rmtree(out / folder.MODELS / name, ignore_errors=True)
            kind = "" if isinstance(error, Diverged | InputError) else f"{type(error).__name__}: "
            return Failed(error=kind + first_line(error))

    def _train_and_score(self, name: str, hardware: Hardware, out: Path) -> Scored:
        if hardware not in self._features:
            self._features[hardware] = Features(self._seen, self.data.roles, self.recipe, hardware)
        features, task = self._features[hardware], self.data.task
        with (
            features.cache.timing() as clock,
            torch.random.fork_rng([0] if hardware.is_cuda else []),
        ):
            torch.manual_seed(self.recipe.seed)
            fitted = METHODS[name].fit(features, self._split, task, self.recipe)
        if not fitted.outputs.isfinite().all():
            raise Diverged(f"its outputs are not finite numbers in {hardware.precision}")
        if fitted.needs_calibration:
            task = task.calibrated(fitted.outputs, self._validation_truth)
        task = task.with_rule(fitted.outputs, self._validation_truth)

        model_path = f"{folder.MODELS}/{name}"
        predictions_path = f"{folder.PREDICTIONS}/{name}.parquet"
        model = Model(name, self.data.roles, fitted.preprocessor, fitted.network, task, hardware)
        model_folder.save(model, out / model_path)
        seconds = self._predict_test_rows(name, out / model_path, hardware, out / predictions_path)
        return Scored(
            family=METHODS[name].family,
            validation=task.scores(fitted.outputs, self._validation_truth),
            test=score_intervals(task, self._test_truth, self._decisions[name]),
            fit_seconds=round(clock.seconds, 3),
            predict_seconds=round(seconds, 3),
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
        outputs = model.outputs(self._test)
        seconds = time.perf_counter() - started
        self._decisions[name] = model.task.decide(outputs.values)
        table = model.tabulate(outputs, probabilities=True)
        for fact in "label", "place", "source":
            table = table.add_column(0, fact, self._test.facts[fact])
        write_table(table, file)
        return seconds

    def _split_table(self) -> pa.Table:
        parts = np.empty(len(self.data.examples), object)
        for part, rows in self.data.split._asdict().items():
            parts[rows] = part
        return self.data.examples.with_facts(part=parts).facts.select(["source", "place", "part"])
