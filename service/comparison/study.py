"""A whole run: the comparison, the evidence around it, and the files that record them."""

import platform
from importlib.metadata import version
from pathlib import Path

import numpy as np

from topwork.finetune import model_folder
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.errors import NothingTrained
from topwork.finetune.events import emit, notice
from topwork.finetune.hardware import Hardware
from topwork.finetune.recipe import Recipe
from topwork.service import diagnosis
from topwork.service.batch.writers import write_table
from topwork.service.comparison import folder, glimpses, reruns, slices, verdict
from topwork.service.comparison.pairing import save_for_pairing
from topwork.service.comparison.results import (
    Data,
    Failed,
    Plan,
    Results,
    RowCounts,
    Scored,
    Target,
)
from topwork.service.comparison.rivals import Rival
from topwork.service.comparison.runner import Comparison, Started
from topwork.service.methods import BUILDERS

LIBRARIES = ("topwork", "torch", "transformers", "timm", "accelerate", "tokenizers", "numpy")


class Study:
    def __init__(self, data: Labelled, recipe: Recipe, hardware: Hardware) -> None:
        self.data, self.recipe, self.hardware = data, recipe, hardware
        self._comparison = Comparison(data, recipe, hardware)
        self._given_test = data.as_given(data.split.test)
        self._slices = slices.of(self._given_test, recipe.slice, data.roles.notation)
        self._rival: Rival | None = None

    def plan(self, notices: list[str]) -> Plan:
        data, task, comparison = self.data, self.data.task, self._comparison
        backbone = " and ".join(comparison.features.backbone_names.values())
        sizes = {part: len(rows) for part, rows in data.split._asdict().items()}
        return Plan(
            task=Target(
                kind=task.kind,
                classes=task.classes,
                labels=list(data.roles.labels),
                positive=task.positive_class,
            ),
            rows=RowCounts(**sizes, left_out=data.left_out),
            metric=task.metric,
            data=Data(
                name=data.examples.name,
                held_out={str(source.parts[0]): source.name for source in data.sources[1:]},
                fingerprint=data.fingerprint,
                columns=data.roles.described(),
            ),
            seed=self.recipe.seed,
            backbone=backbone if comparison.families - {"baseline"} else None,
            device=self.hardware.device.type,
            precision=self.hardware.precision,
            recipe=self.recipe.model_dump(mode="json"),
            notices=notices,
        )

    def prepare(self, against: Path | None) -> None:
        """All that can fail through the user's fault, before any training."""
        if against:
            self._rival = Rival.of(
                against, self._given_test, self.data.roles, self.data.task, self.hardware
            )
        self._comparison.load_what_is_needed()

    def run(self, out: Path, notices: list[str]) -> Results:
        comparison, metric = self._comparison, self.data.task.metric
        methods = comparison.run(out)
        scored = {name: result for name, result in methods.items() if isinstance(result, Scored)}
        if not scored:
            reasons = [f"{n}: {m.error}" for n, m in methods.items() if isinstance(m, Failed)]
            raise NothingTrained(f"No method gave a model. {'; '.join(reasons)}.")
        best = verdict.best_of(scored, metric)
        graded, outputs = comparison.graded[best], comparison.outputs[best]

        emit(Started("diagnosis"))
        model = model_folder.load(out / scored[best].model, BUILDERS, self.hardware)
        findings = diagnosis.diagnose(diagnosis.Case(comparison, methods, model), out)
        for finding in findings:
            notice(str(finding))
        glimpses.write(comparison, scored, model, out)
        save_for_pairing(comparison.test, outputs, out)

        against = self._rival.weigh(graded, model, outputs) if self._rival else None
        repeats, curve = reruns.repeats(comparison), reruns.learning_curve(comparison, best)
        results = Results(
            **self.plan(notices).model_dump(),
            best=best,
            verdict=[],
            differences=verdict.differences(scored, comparison.graded),
            methods=methods,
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

    def _write_split(self, out: Path) -> None:
        parts = np.empty(len(self.data.examples), object)
        for part, rows in self.data.split._asdict().items():
            parts[rows] = part
        facts = self.data.examples.with_facts(part=parts).facts
        write_table(facts.select(["source", "place", "part"]), out / folder.SPLIT)
