"""Whether the models learnt too little, too much, or not at all."""

from collections.abc import Iterator

from topwork.finetune.encoding.pixels import ImagePreprocessor, typical_side
from topwork.service.evaluation.findings.diagnosis import Diagnosis
from topwork.service.registry import METHODS
from topwork.service.results import Failed, Finding

# These are shares of the way from a constant's score to a perfect one.
POOR, WEAK, NEARLY_PERFECT = 0.5, 0.8, 0.95
WIDE_GAP = 0.25
# These are shares of a loss.
STILL, STEEP, RISEN, BLOWN_UP = 0.003, 0.08, 0.15, 1.0
SEVERE_SHRINKING = 4


def diverged_or_stalled(run: Diagnosis) -> Iterator[Finding]:
    lower = "Fit it again with a lower --learning-rate."
    for name, method in run.comparison.methods.items():
        if isinstance(method, Failed):
            if method.diverged:
                yield Finding(
                    kind="diverged",
                    evidence=f"{name} diverged, and gave no model.",
                    next_step=lower,
                )
            continue
        if len(curve := method.curve) < 2 or method.cut_short:
            continue
        first, last, losses = curve[0], curve[-1], [epoch.validation_loss for epoch in curve]
        start, end = (run.progress(epoch.validation_score) for epoch in (first, last))
        trained = [epoch.train_loss for epoch in curve if epoch.train_loss is not None]
        has_blown_up = trained[-1] > (1 + BLOWN_UP) * trained[0] and losses[-1] > losses[0]
        if has_blown_up or (start > 0.3 and end < start / 2):
            yield Finding(
                kind="diverged",
                evidence=f"{name} diverged: by epoch {last.number:.3g} its training loss was "
                f"{trained[-1]:.3g}, and its validation score had gone from "
                f"{run.shown(first.validation_score)} to {run.shown(last.validation_score)}.",
                next_step=lower,
            )
        elif max(losses) - min(losses) < STILL * losses[0] and end < NEARLY_PERFECT:
            yield Finding(
                kind="stalled",
                evidence=f"{name} stalled: its validation loss stayed at {losses[0]:.3g} "
                f"up to epoch {last.number:.3g}.",
                next_step="If the inputs bear on the label, fit it with another --learning-rate.",
            )


def underfitting(run: Diagnosis) -> Iterator[Finding]:
    name, curve = run.best.method, run.comparison.scored[run.best.method].curve
    if run.comparison.scored[name].cut_short:
        yield Finding(
            kind="cut short",
            evidence=f"The time limit cut {name} short, and it may have had more to learn.",
            next_step="Give a longer --time-limit.",
        )
    elif len(curve) > 2 and curve[-1].validation_loss < (1 - STEEP) * curve[-2].validation_loss:
        yield Finding(
            kind="underfitting",
            evidence=f"{name} may be underfitting: its validation loss was still falling when it "
            f"stopped, from {curve[-2].validation_loss:.3g} to {curve[-1].validation_loss:.3g}.",
            next_step=f"Fit it with --epochs {round(3 * curve[-1].number)}.",
        )
    elif (
        not (METHODS[name].ignores_inputs or METHODS[name].memorises)
        and run.progress(run.training_score) < POOR
    ):
        remedy = "more --epochs or a larger model" if curve else "a more flexible method"
        yield Finding(
            kind="underfitting",
            evidence=f"{name} underfits: it scores only {run.shown(run.training_score)} on its "
            f"own training rows, where a constant guess gets about {run.shown(run.constant[2])}.",
            next_step=f"Try {remedy}. If nothing helps, the inputs do not settle the label.",
        )


def overfitting(run: Diagnosis) -> Iterator[Finding]:
    name, curve = run.best.method, run.comparison.scored[run.best.method].curve
    lowest = min(curve, key=lambda epoch: epoch.validation_loss, default=None)
    if (
        not METHODS[name].memorises
        and run.progress(run.training_score) - run.progress(run.validation_score) > WIDE_GAP
    ):
        yield Finding(
            kind="overfitting",
            evidence=f"{name} overfits: it scores {run.shown(run.training_score)} on training "
            f"rows, but {run.shown(run.validation_score)} on held-out rows.",
            next_step="More labelled rows are the likeliest help; --learning-curve shows how much.",
        )
    elif (
        lowest
        and lowest.number
        and curve[-1].validation_loss > (1 + RISEN) * lowest.validation_loss
    ):
        yield Finding(
            kind="overfitting",
            evidence=f"{name} overfits after epoch {lowest.number:g}: its validation loss rose "
            f"from {lowest.validation_loss:.3g} to {curve[-1].validation_loss:.3g}.",
            next_step="Its best epoch was kept. Add rows, not epochs.",
        )


def shrunk_images(run: Diagnosis) -> Iterator[Finding]:
    rows, columns = run.best.preprocessor, run.best.roles.modalities.get("image")
    pixels = rows.parts.get("image")
    if not isinstance(pixels, ImagePreprocessor) or run.progress(run.validation_score) >= WEAK:
        return
    side = typical_side(run.dataset.seen.table.select(columns))
    if side >= SEVERE_SHRINKING * pixels.side:
        yield Finding(
            kind="shrunk images",
            evidence=f"The score is weak, and {run.best.method} sees images of about {side:,} "
            f"pixels shrunk to {pixels.side}, which hides small details.",
            next_step="Crop them to what matters, or give the backbone a larger --image-size.",
        )
