"""JSON lines on stderr, with anything shaped like a credential removed."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime

_CREDENTIAL = re.compile(r"\b(sfk|sfu|sfp|sfcb|e2b|kv[a-z])_[A-Za-z0-9_.=-]+")
REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
_LEVEL_NAMES = {"WARNING": "warn", "CRITICAL": "error"}


def redact(text: str) -> str:
    return _CREDENTIAL.sub(r"\1_[redacted]", text)


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": _LEVEL_NAMES.get(record.levelname, record.levelname.lower()),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if request_id := REQUEST_ID.get():
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return redact(json.dumps(line, default=str))


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """anyio's Unix sockets raise this, harmlessly, if data arrives just as their reader is cancelled."""
    return not record.getMessage().startswith("Exception in callback Future.set_result(None)")


def log_to_stderr(service: str, level: str = "info") -> None:
    """Log keyvm at `level` and libraries from warnings up. `extra={"fields": {...}}` adds keys to a line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(service))
    handler.setLevel(level.upper())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("asyncio").addFilter(_is_worth_logging)
    logging.getLogger("keyvm").setLevel(level.upper())
