"""The faults that Topwork explains, and the phrases that its messages share."""

import errno
import math
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

TO_USE_LESS_MEMORY = (
    "Use fewer rows or classes, --ignore some columns, give a smaller --backbone, "
    "--max-tokens or --image-size, or run it with more memory"
)


class InputError(ValueError):
    """The data or the options are at fault. The message names the cause and the way out."""


class Diverged(ArithmeticError):
    """A loss or an output stopped being a finite number."""


class NothingTrained(RuntimeError):
    """Every method failed."""


class TeamBroken(OSError):
    """Another process of the job has gone."""


def is_disk_full(error: BaseException | None) -> bool:
    """safetensors and tokenizers say so only in words."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return error is not None and (
        getattr(error, "errno", None) in codes
        or any(f"(os error {code})" in str(error) for code in codes)
        or is_disk_full(error.__cause__)
    )


def is_fatal(error: BaseException) -> bool:
    """Whether the rest of a run would fail too."""
    return isinstance(error, TeamBroken) or is_disk_full(error)


def listed(items: Iterable[object], most: int = 8) -> str:
    """Join items with commas, cutting a long list short."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def quoted(items: Iterable[object], most: int = 8) -> str:
    return listed((f'"{item}"' for item in items), most)


def cited(cell: object) -> str:
    """The start of a user's cell. It holds no double quote, so a report can find it to blank it."""
    return '"{}"'.format(str(cell)[:40].replace('"', "'"))


def roughly(value: float, spread: float = math.inf) -> str:
    """To three digits, which gives no one row's value away, or to two of its column's spread."""
    digits = max(3, 2 + math.ceil(math.log10(1 + abs(value) / (spread or math.inf))))
    return f"{float(f'{value:.{digits}g}'):,.12g}"


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural}"


def suggestion(name: str, known: Sequence[str]) -> str:
    close = get_close_matches(name, known, n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def printable(text: str) -> str:
    """Spell out control characters: a terminal would obey an escape sequence in a user's cell."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
