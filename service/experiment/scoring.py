"""Gather the evidence on the trained methods, and write the files that record it."""

import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa

from topwork.finetune.core.events import Started, emit
from topwork.finetune.data.writers import write_table
from topwork.finetune.features.dataset import Dataset
from topwork.service import loading, run_folder
from topwork.service.dispensable import dispensable
from topwork.service.evaluation import findings, report_samples, slices, verdict
from topwork.service.evaluation.comparison import Comparison
from topwork.service.evaluation.intervals import Predictions
from topwork.service.evaluation.pairing import save_for_pairing
from topwork.service.experiment import folds, reruns
from topwork.service.experiment.experiment import Experiment, obstacle_to_folds
from topwork.service.experiment.planning import Prepared
from topwork.service.experiment.refit import Refitted
from topwork.service.results import REFIT, Origin, Results

LIBRARIES = ("topwork", "torch", "transformers", "timm", "accelerate", "tokenizers", "numpy")
MAX_TEST_ROWS_TO_SUGGEST_FOLDS = 500


def results_of(
    experiment: Experiment,
    prepared: Prepared,
    comparison: Comparison,
    refitted: Refitted | None,
    out: Path,
    notices: list[str],
) -> Results:
    dataset, best = comparison.dataset, comparison.trained[comparison.best]
    pooled, differences = None, comparison.differences()
    if experiment.recipe.folds:
        pooled, differences = folds.pooled(experiment, comparison, out)
    emit(Started("diagnosis"))
    model = loading.load_on(out / best.scored.model, experiment.hardware)
    is_small = len(dataset.test) < MAX_TEST_ROWS_TO_SUGGEST_FOLDS and not experiment.recipe.folds
    would_help = is_small and not obstacle_to_folds(dataset, experiment.recipe)
    found = findings.diagnose(findings.Diagnosis(comparison, model, pooled, would_help), out)
    with dispensable("the report's mistakes and maps"):
        report_samples.write(comparison, model, out)
    _write_split(dataset, out)

    # A refit that the time limit cut short may be the worse model.
    final = refitted if refitted and not refitted.record.cut_short else None
    task, outputs = best.task, best.test_outputs
    if final and final.outputs is not None:
        task, outputs = final.task, final.outputs
    tested = Predictions.of(task, dataset.test, outputs)
    save_for_pairing(dataset.test, dataset.test_as_given, outputs, out)
    against = prepared.reference.compare(tested, outputs) if prepared.reference else None

    leak, repeats = reruns.without_leaks(comparison, out), reruns.repeats(comparison, out)
    curve = reruns.learning_curve(comparison, out)
    origins = _origins(comparison) if experiment.needs_weights else {}
    plan = replace(experiment, dataset=dataset).plan(notices)
    plan.backbone = " and ".join(each.name for each in origins.values()) or None
    results = Results(
        **plan.model_dump(),
        backbones=origins,
        setup=prepared.setup,
        best=comparison.best,
        ties=comparison.ties,
        model=REFIT if final else comparison.best,
        weighted=tested.is_weighted,
        leak=leak,
        verdict=[],
        differences=differences,
        folds=pooled,
        folds_would_help=would_help,
        methods=comparison.methods,
        refit=refitted.record if refitted else None,
        findings=found,
        slices=slices.scores(experiment.slices, comparison.on_test(comparison.best)),
        against=against,
        repeats=repeats,
        learning_curve=curve,
        versions={"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
    )
    results.verdict = verdict.sentences(results)
    return results


def _origins(comparison: Comparison) -> dict[str, Origin]:
    backbones = comparison.context.features.backbones
    return {
        modality: Origin(name=name, revision=backbones.revision(modality))
        for modality, name in backbones.names.items()
    }


def _write_split(dataset: Dataset, out: Path) -> None:
    examples, parts = dataset.examples, np.full(len(dataset.examples), "unused", object)
    for part, rows in dataset.split._asdict().items():
        parts[rows] = part
    table = pa.table({"source": examples.sources, "place": examples.places, "part": parts})
    write_table(table, out / run_folder.SPLIT)
