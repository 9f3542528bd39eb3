"""A whole run: the comparison, the evidence around it, and the files that record them."""

import platform
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import numpy as np

from topwork.finetune import deadline, model_folder
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.errors import InputError, NothingTrained
from topwork.finetune.events import Started, emit, notice
from topwork.finetune.hardware import Hardware, keep_fewer_kernels
from topwork.finetune.recipe import Recipe
from topwork.service import diagnosis
from topwork.service.batch.writers import write_table
from topwork.service.comparison import (
    ablation,
    choice,
    folder,
    glimpses,
    journal,
    reruns,
    slices,
    sweeps,
    timetable,
    verdict,
)
from topwork.service.comparison.class_scores import as_set
from topwork.service.comparison.pairing import save_for_pairing
from topwork.service.comparison.refit import refit
from topwork.service.comparison.results import (
    MAX_ROWS_OF_A_RARE_NAME,
    REFIT,
    Data,
    Failed,
    Origin,
    Plan,
    Results,
    RowCounts,
    Scored,
    Setup,
    Target,
)
from topwork.service.comparison.rivals import Rival
from topwork.service.comparison.runner import Comparison
from topwork.service.methods import BUILDERS
from topwork.service.planning.setup import Planner, too_short

LIBRARIES = ("topwork", "torch", "transformers", "timm", "accelerate", "tokenizers", "numpy")


class Study:
    setup: Setup
    _comparison: Comparison

    def __init__(self, data: Labelled, recipe: Recipe, hardware: Hardware) -> None:
        if recipe.time_limit and (recipe.repeats > 1 or recipe.learning_curve):
            raise InputError(
                "--time-limit cannot go with --repeats or --learning-curve, whose runs compare "
                "only if each is trained to its end. Leave one out."
            )
        sweeps.check(recipe, data.roles)
        if recipe.refit is True and data.has_few_rows:
            notice("--refit adds nothing here: with few rows, every model learns them all.")
            recipe = recipe.model_copy(update={"refit": False})
        self.data, self.recipe, self.hardware = data, recipe, hardware
        self._planner = Planner(data, recipe, hardware)
        self._backbones = self._planner.candidates
        self._given_test = data.as_given(data.split.test)
        self._slices = slices.of(self._given_test, recipe.slice, data.roles)
        self._rival: Rival | None = None

    def plan(self, notices: list[str]) -> Plan:
        data, task = self.data, self.data.task
        sizes = {part: len(rows) for part, rows in data.split._asdict().items()}
        return Plan(
            task=Target(
                kind=task.kind,
                classes=task.classes,
                labels=list(data.roles.labels),
                positive=task.positive_class,
                rare=self._rare_labels(),
            ),
            rows=RowCounts(**sizes, left_out=data.left_out, trained_on=data.trained_on),
            few_rows=data.has_few_rows,
            metric=task.metric,
            data=Data(
                name=data.examples.name,
                held_out={str(source.parts[0]): source.name for source in data.sources[1:]},
                fingerprint=data.fingerprint,
                columns=data.roles.described(),
            ),
            seed=self.recipe.seed,
            backbone=" and ".join(self._backbones) if self._planner.needs_weights else None,
            device=self.hardware.device.type,
            precision=self.hardware.precision,
            recipe=self.recipe.model_dump(mode="json"),
            notices=notices,
        )

    def identity(self) -> journal.Identity:
        return journal.identity_of(self.data, self.recipe, self.hardware)

    def prepare(self, against: Path | None, saved: Setup | None) -> None:
        """All that can fail through the user's fault, before any training."""
        data, hardware = self.data, self.hardware
        keep_fewer_kernels()
        if against and data.is_tested_on_seen_rows:
            raise InputError("--against needs test rows that training lacks. Give other ones.")
        try:
            if against:
                given, left_out = self._given_test, data.trained_on
                self._rival = Rival.of(
                    against, given, data.roles, data.task, hardware, (), left_out
                )
            setup = self.setup = saved or self._planner.setup()
            for text in saved.notices if saved else ():
                notice(text)
            if setup.train_share < 1:
                self.data = data.with_share(setup.train_share, self.recipe.seed)
            recipe = setup.applied(self.recipe)
            self._comparison = Comparison(self.data, recipe, hardware, setup.seconds_a_row)
            self._backbones = list(self._comparison.features.shelf.names.values())
            self._comparison.load_what_is_needed()
        except deadline.OutOfTime:
            raise self._too_short() from None

    def run(self, out: Path, notices: list[str]) -> Results:
        comparison, methods = self._comparison, self._compare(out)
        scored = {name: result for name, result in methods.items() if isinstance(result, Scored)}
        best = comparison.best_of(scored)
        graded = comparison.graded[best]
        refitted = refit(comparison, best, scored[best], out) if self.recipe.refit else None

        emit(Started("diagnosis"))
        model = model_folder.load(out / scored[best].model, BUILDERS, self.hardware)
        findings = diagnosis.diagnose(diagnosis.Case(comparison, methods, model), out)
        for finding in findings:
            notice(str(finding))
        glimpses.write(comparison, scored, model, out)
        # One that the time limit cut short may be the worse model.
        chosen = REFIT if refitted and not refitted.cut_short else best
        outputs = comparison.outputs.get(chosen, comparison.outputs[best])
        tested = comparison.grade(graded.task, outputs)
        save_for_pairing(comparison.test, self._given_test, outputs, out)
        against = self._rival.weigh(tested, outputs) if self._rival else None
        leak = ablation.without_leaks(comparison, out)
        repeats, curve = (
            reruns.repeats(comparison, out),
            reruns.learning_curve(comparison, best, out),
        )
        results = Results(
            **self.plan(notices).model_dump(),
            backbones=self._origins(),
            setup=self.setup,
            best=best,
            model=chosen,
            weighted=graded.is_weighted,
            leak=leak,
            verdict=[],
            differences=choice.differences(scored, comparison.graded, comparison.best_of),
            methods=methods,
            refit=refitted,
            findings=findings,
            slices=slices.scores(self._slices, graded),
            against=against,
            repeats=repeats,
            learning_curve=curve,
            versions={"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
        )
        results.verdict = verdict.sentences(results)
        self._write_split(out)
        return results

    def _compare(self, out: Path) -> dict[str, Scored | Failed]:
        with deadline.wrapping_up(timetable.for_methods(self.recipe, deadline.left())):
            methods = self._comparison.run(out)
        failed = {name: each for name, each in methods.items() if isinstance(each, Failed)}
        if methods.keys() - failed <= {"constant"} and any(f.out_of_time for f in failed.values()):
            raise self._too_short()
        if len(failed) == len(methods):
            reasons = (f"{name}: {each.error}" for name, each in failed.items())
            raise NothingTrained(f"No method gave a model. {'; '.join(reasons)}.")
        return methods

    def _rare_labels(self) -> list[str]:
        task, labels = self.data.task, self.data.examples.fact("label")
        if not task.classes:
            return []
        counts = Counter(name for label in task.spelt(labels) for name in as_set(label))
        return sorted(name for name, rows in counts.items() if rows <= MAX_ROWS_OF_A_RARE_NAME)

    def _too_short(self) -> InputError:
        """The time ran out where the plan said that it would not, so only a guess is left."""
        return too_short(self.recipe, max(self.recipe.time_limit or 0, -deadline.left()))

    def _origins(self) -> dict[str, Origin]:
        features = self._comparison.features
        return {
            modality: Origin(name=name, revision=features.shelf.revision(modality))
            for modality, name in features.shelf.names.items()
            if self._planner.needs_weights
        }

    def _write_split(self, out: Path) -> None:
        parts = np.full(len(self.data.examples), "unused", object)
        for part, rows in self.data.split._asdict().items():
            parts[rows] = part
        facts = self.data.examples.with_facts(part=parts).facts
        write_table(facts.select(["source", "place", "part"]), out / folder.SPLIT)
