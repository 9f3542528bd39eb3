"""Score a saved model on labelled rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from topwork.finetune.data import sources
from topwork.finetune.data.usable import usable
from topwork.finetune.errors import InputError, quoted
from topwork.finetune.events import notice
from topwork.finetune.model import Model
from topwork.service.comparison import slices
from topwork.service.comparison.intervals import Graded, score_intervals
from topwork.service.comparison.results import Evaluation
from topwork.service.comparison.rivals import Rival
from topwork.service.diagnosis import held_out


def evaluate(
    model: Model,
    data: object,
    labels: Sequence[str],
    sliced: Sequence[str],
    against: Path | None,
    notices: list[str],
) -> Evaluation:
    roles, task, labels = model.roles, model.task, labels or model.roles.labels
    if len(labels) != len(roles.labels):
        raise InputError(f"Give one --label for each of {quoted(model.roles.labels)}, in order.")
    source = sources.read_held_out(data, labels, "test")
    examples = usable(source, roles, type(task), labels)
    if unknown := task.unknown(examples.fact("label")):
        notice(f"Never trained on, so always wrong: {quoted(unknown)}.")
    given = source.take(examples.fact("row"))
    by_value = slices.of(given, sliced, roles.notation)
    rival = against and Rival.of(against, given, roles, task, model.hardware, labels)

    outputs, is_known = model.outputs(examples).values, model.summary.has_seen(examples)
    graded = Graded(task, task.truth(examples), task.decide(outputs), examples.fact("cluster"))
    findings = [
        *held_out.overlap(examples, graded, is_known, np.zeros_like(is_known)),
        *held_out.shift(examples, model),
    ]
    for finding in findings:
        notice(str(finding))
    weighed = rival.weigh(graded, model, outputs, is_known) if rival else None
    return Evaluation(
        method=model.method,
        rows=len(examples),
        left_out=len(source) - len(examples),
        metric=task.metric,
        scores=score_intervals(graded),
        slices=slices.scores(by_value, graded),
        against=weighed,
        precision=model.hardware.precision,
        findings=findings,
        notices=notices,
    )
