"""Numbers as people read them."""

from topwork.service.comparison.results import Interval


def percent(share: float) -> str:
    return f"{share:.1%}"


def points(share: float) -> str:
    """Percentage points, with a second decimal where one would show a real gap as zero."""
    return f"{100 * share:.{2 if 0 < abs(share) < 5e-4 else 1}f}"


def span(interval: Interval) -> str:
    return f"{100 * interval.low:.1f} to {100 * interval.high:.1f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def metric_name(metric: str) -> str:
    return metric.replace("_f1", "-F1")
