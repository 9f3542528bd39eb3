"""What may be wrong with a run. Each finding gives its evidence and a next step."""

from collections.abc import Callable, Iterable
from pathlib import Path

from topwork.finetune.core.budget import OutOfTime
from topwork.finetune.core.errors import listed
from topwork.finetune.core.events import notice
from topwork.service.dispensable import dispensable
from topwork.service.evaluation.findings import fitting, held_out, labels, near_copies
from topwork.service.evaluation.findings.diagnosis import Diagnosis
from topwork.service.results import Finding

__all__ = ["Diagnosis", "diagnose"]

SECONDS_TO_BEGIN = 0.5


def diagnose(run: Diagnosis, out: Path) -> list[Finding]:
    """Gravest first. Also writes the ranking of doubtful labels."""
    test = run.dataset.test
    of_the_test: dict[str, Callable[[], Iterable[Finding]]] = {
        "a lack of signal": lambda: held_out.no_better_than_constant(run),
        "leaks": lambda: held_out.leaks_of(run),
        "drift": lambda: held_out.drift(run),
        "overlap": lambda: near_copies.overlap(run),
        "shift": lambda: held_out.shift(test, run.best),
        "too few rows": lambda: held_out.too_few_rows(run),
    }
    of_the_training: dict[str, Callable[[], Iterable[Finding]]] = {
        "divergence": lambda: fitting.diverged_or_stalled(run),
        "underfitting": lambda: fitting.underfitting(run),
        "overfitting": lambda: fitting.overfitting(run),
        "shrunk images": lambda: fitting.shrunk_images(run),
        "doubtful labels": lambda: labels.doubtful(run, out),
    }
    findings, left_out = list[Finding](), []
    for subject, check in (of_the_test | of_the_training).items():
        with dispensable(f"the check for {subject}"):
            try:
                run.comparison.context.budget.check(SECONDS_TO_BEGIN)
                findings += check()
            except OutOfTime:
                left_out.append(subject)
    if left_out:
        findings.append(
            Finding(
                kind="unchecked",
                evidence=f"The time limit left no time to look for {listed(left_out, 10)}.",
                next_step="Give a longer --time-limit to have that done.",
                clouds_the_score=left_out[0] in of_the_test,
            )
        )
    for finding in findings:
        notice(str(finding))
    return findings
