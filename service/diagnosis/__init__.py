"""What may be wrong with a run. Each finding gives its evidence and a next step."""

from pathlib import Path

from topwork.service.comparison.results import Finding
from topwork.service.diagnosis import fitting, held_out, labels
from topwork.service.diagnosis.case import Case

__all__ = ["Case", "diagnose"]


def diagnose(case: Case, out: Path) -> list[Finding]:
    """Gravest first. Also writes the ranking of doubtful labels."""
    test, doubts = case.comparison.test, labels.out_of_fold(case)
    labels.write_suspects(case, doubts, out)
    return [
        *held_out.no_better_than_constant(case),
        *held_out.leaks_of(case),
        *held_out.overlap(test, case.graded, *held_out.recurring(case)),
        *held_out.shift(test, case.best),
        *held_out.too_few_rows(case),
        *fitting.diverged_or_stalled(case),
        *fitting.underfitting(case),
        *fitting.overfitting(case),
        *fitting.shrunk_images(case),
        *labels.outliers(case, doubts),
        *labels.mislabelled(doubts),
    ]
