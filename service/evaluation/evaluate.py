"""Score a saved model on labelled rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from topwork.finetune.core import metrics
from topwork.finetune.core.errors import InputError, counted, quoted
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import LabelledExamples
from topwork.finetune.data.readers import sources
from topwork.finetune.data.splits import copies
from topwork.finetune.data.usable import usable
from topwork.finetune.models.model import Model
from topwork.finetune.models.pipeline import on_truncation
from topwork.service.evaluation import slices
from topwork.service.evaluation.findings import held_out
from topwork.service.evaluation.intervals import Predictions, score_intervals
from topwork.service.evaluation.reference_model import ReferenceModel
from topwork.service.results import Evaluation, Finding, Interval


def evaluate_model(
    model: Model,
    data: object,
    named: Recipe,
    against: Path | None,
    notices: list[str],
    *,
    include_trained: bool,
) -> Evaluation:
    """`named` has the columns of the labels, and those to slice by."""
    roles, task, labels = model.roles, model.task, named.label or model.roles.labels
    if len(labels) != len(roles.labels):
        raise InputError(f"Give one --label for each of {quoted(model.roles.labels)}, in order.")
    if against and include_trained:
        raise InputError("--against judges by rows that neither model trained on. Leave one out.")
    source = sources.read_held_out(data, labels, "test", named.encoding)
    examples = usable(source, roles, task.read, labels)
    left_out, is_known = len(source) - len(examples), model.has_seen(examples)
    findings = list(_overlap(model, examples, is_scored=include_trained))
    examples = examples if include_trained else examples.take(np.flatnonzero(~is_known))
    examples = model.profile.seen.clustered(examples)
    if unknown := task.unknown(examples.labels):
        notice(f"Never trained on, so always wrong: {quoted(unknown)}.")
    given, trained_on = source.take(examples.source_rows), int(is_known.sum())
    by_value = slices.of(given, named.slice, roles)
    reference = against and ReferenceModel.of(
        against, given, roles, task, model.hardware, labels, trained_on
    )

    outputs, _, truncated = model.outputs(examples)
    predicted = Predictions.of(task, examples, outputs)
    if truncated:
        notice(on_truncation(len(truncated), len(examples)))
    findings += held_out.shift(examples, model)
    for finding in findings:
        notice(str(finding))
    return Evaluation(
        method=model.method,
        rows=len(examples),
        left_out=left_out,
        trained_on=trained_on if model.profile.seen.can_tell else None,
        truncated=len(truncated),
        weighted=predicted.is_weighted,
        metric=task.metric if task.classes else slices.meaningful_metric([predicted]),
        scores=_meaningful(score_intervals(predicted), predicted),
        slices=slices.scores(by_value, predicted),
        against=reference.compare(predicted, outputs) if reference else None,
        precision=model.hardware.precision,
        findings=findings,
        notices=notices,
    )


def _overlap(model: Model, examples: LabelledExamples, *, is_scored: bool) -> Iterator[Finding]:
    seen = model.profile.seen
    if not seen.can_tell:
        notice(
            "Equal rows are common in this model's data, so those it learnt from are scored too."
        )
    matches = seen.matches(examples)
    if not (count := int((matches != copies.NO_MATCH).sum())):
        return
    pairs = copies.named_pairs(examples, matches, seen.place)
    if count == len(examples) and not is_scored:
        raise InputError(
            f"The model learnt from every row of {examples.name} ({pairs}), so a score would only "
            "show what it remembers. Give newer rows, or add --include-trained."
        )
    yield Finding(
        kind="overlap",
        evidence=f"The model learnt from {count:,} of {counted(len(examples), 'row')} ({pairs}).",
        next_step="They flatter its scores."
        if is_scored
        else "They are left out of the scores, unless you add --include-trained.",
        clouds_the_score=is_scored,
    )


def _meaningful(scores: dict[str, Interval], predicted: Predictions) -> dict[str, Interval]:
    """R² and a correlation need values that vary."""
    is_constant = (predicted.targets == predicted.targets[0]).all()
    undefined = metrics.FITS if is_constant else {}
    return {name: each for name, each in scores.items() if name.split(":")[0] not in undefined}
