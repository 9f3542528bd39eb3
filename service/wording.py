"""Numbers as people read them."""

import math

from topwork.finetune import metrics
from topwork.finetune.recipe import flag
from topwork.finetune.trials import Choice
from topwork.service.comparison.results import Interval, Scored


def figure(metric: str, score: float) -> str:
    if metrics.is_share(metric):
        return f"{score:.1%}"
    if metrics.sign(metric) > 0:
        return f"{score:z.3f}"
    return quantity(score)


def quantity(value: float) -> str:
    """In the user's units, so with three significant digits at least."""
    return f"{value:,.{min(12, max(0, 2 - math.floor(math.log10(abs(value) or 1))))}f}"


def amount(metric: str, difference: float) -> str:
    """In `unit`s. Points get a second decimal where one would show a real gap as zero."""
    if metrics.is_share(metric):
        return f"{100 * difference:.{2 if 0 < abs(difference) < 5e-4 else 1}f}"
    return figure(metric, difference)


def unit(metric: str) -> str:
    return "points" if metrics.is_share(metric) else f"in {metrics.title(metric)}"


def span(metric: str, interval: Interval) -> str:
    return " to ".join(
        figure(metric, end).removesuffix("%") for end in (interval.low, interval.high)
    )


def cross_validated(metric: str, method: Scored) -> str:
    return figure(metric, method.cross_validation[metric]) if method.cross_validation else ""


def as_flags(options: Choice) -> str:
    flags = (
        f"{flag(name)} {value:{'g' if isinstance(value, float) else ''}}"
        for name, value in options.items()
    )
    return " ".join(flags) or "its defaults"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: int) -> str:
    return (
        f"{count / 1e6:,.{1 if count < 1e7 else 0}f} MB"
        if count >= 1e5
        else f"{count / 1e3:.0f} kB"
    )
