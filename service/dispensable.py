"""Work whose failure must not cost a run its models."""

from collections.abc import Iterator
from contextlib import contextmanager

from topwork.finetune.core.errors import first_line, is_fatal
from topwork.finetune.core.events import notice


@contextmanager
def dispensable(work: str, notices: list[str] | None = None) -> Iterator[None]:
    """A failure becomes a notice. `notices` are those of results that are already made."""
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise
        reason = f"{type(error).__name__}: {first_line(error)}"
        notice(text := f"Left out {work}, which failed ({reason}). The models are not affected.")
        if notices is not None:
            notices.append(text)
