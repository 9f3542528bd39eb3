"""What may be wrong with a run. Each finding gives its evidence and a next step."""

from collections.abc import Callable, Iterable
from pathlib import Path

from topwork.finetune import deadline
from topwork.finetune.errors import listed
from topwork.service.comparison.results import Finding
from topwork.service.diagnosis import fitting, held_out, labels, near_copies
from topwork.service.diagnosis.case import Case

__all__ = ["Case", "diagnose"]

SECONDS_TO_BEGIN = 0.5


def diagnose(case: Case, out: Path) -> list[Finding]:
    """Gravest first. Also writes the ranking of doubtful labels."""
    test = case.comparison.test
    of_the_test: dict[str, Callable[[], Iterable[Finding]]] = {
        "a lack of signal": lambda: held_out.no_better_than_constant(case),
        "leaks": lambda: held_out.leaks_of(case),
        "overlap": lambda: near_copies.overlap(case),
        "shift": lambda: held_out.shift(test, case.best),
        "too few rows": lambda: held_out.too_few_rows(case),
    }
    of_the_training: dict[str, Callable[[], Iterable[Finding]]] = {
        "divergence": lambda: fitting.diverged_or_stalled(case),
        "underfitting": lambda: fitting.underfitting(case),
        "overfitting": lambda: fitting.overfitting(case),
        "shrunk images": lambda: fitting.shrunk_images(case),
        "doubtful labels": lambda: labels.doubtful(case, out),
    }
    findings, left_out = list[Finding](), []
    for subject, check in (of_the_test | of_the_training).items():
        try:
            deadline.check(SECONDS_TO_BEGIN)
            findings += check()
        except deadline.OutOfTime:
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
    return findings
