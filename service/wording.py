"""Numbers as people read them."""

import math
from collections.abc import Iterable

from topwork.finetune.core import metrics
from topwork.finetune.core.recipe import flag
from topwork.finetune.core.trials import HyperParams
from topwork.service.results import Interval, Scored

MAX_DECIMALS = 12


def figure(metric: str, score: float, error: float = 0.0) -> str:
    """With more digits than usual, if an `error` that small is to show."""
    if metrics.is_share(metric):
        return f"{score:.{_decimals(100 * error, 1, 1)}%}"
    if metrics.sign(metric) > 0:
        return f"{score:z.{_decimals(error, 1, 3)}f}"
    return quantity(score, error)


def quantity(value: float, error: float = 0.0) -> str:
    """In the user's units: three significant digits at least, and two of its `error`."""
    return f"{value:z,.{_decimals(error, 2, _decimals(value or 1, 3))}f}"


def _decimals(value: float, digits: int, least: int = 0) -> int:
    """That show so many significant digits of a value."""
    needed = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return min(MAX_DECIMALS, max(least, needed))


def amount(metric: str, difference: float) -> str:
    """In `unit`s. Points get a second decimal where one would show a real gap as zero."""
    if metrics.is_share(metric):
        return f"{100 * difference:.{2 if 0 < abs(difference) < 5e-4 else 1}f}"
    return figure(metric, difference, 0 if abs(difference) < 1e-9 else difference)


def unit(metric: str) -> str:
    return "points" if metrics.is_share(metric) else f"in {metrics.title(metric)}"


def ends(metric: str, interval: Interval) -> list[str]:
    width = max(interval.high - interval.low, 1e-6 * abs(interval.high))
    return [figure(metric, end, width) for end in (interval.low, interval.high)]


def span(metric: str, interval: Interval) -> str:
    return " to ".join(end.removesuffix("%") for end in ends(metric, interval))


def cross_validated(metric: str, method: Scored) -> str:
    return figure(metric, method.cross_validation[metric]) if method.cross_validation else ""


def as_flags(options: HyperParams) -> str:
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


def on_weights(weights: Iterable[float]) -> str:
    """A table's note."""
    return "Rows count by their weight, as in the scores." * (len(set(weights)) > 1)
