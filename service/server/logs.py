"""Logs as one JSON object to a line, on standard error."""

import json
import logging
from datetime import UTC, datetime

from dbos import error as dbos_errors

_USUAL_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _USUAL_FIELDS},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _is_news(record: logging.LogRecord) -> bool:
    """DBOS reports a cancelled job as an error."""
    cancelled = dbos_errors.DBOSAwaitedWorkflowCancelledError
    return not (record.exc_info and isinstance(record.exc_info[1], cancelled))


def as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_AsJson())
    handler.addFilter(_is_news)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("topwork").setLevel(logging.INFO)
    # DBOS adds a plain handler of its own, unless it finds one.
    logging.getLogger("dbos").handlers = [logging.NullHandler()]
