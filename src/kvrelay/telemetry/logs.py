"""Log lines as text or JSON, each naming the process that wrote it. JSON also names the request."""

import json
import logging
from datetime import UTC, datetime

from kvrelay.config.settings import LogSettings
from kvrelay.telemetry.spans import Span, current_span

ACCESS_LOGGER = "kvrelay_router.access"


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
        }
        span: Span = getattr(record, "span", None) or current_span()
        if span.request_id:
            line["request_id"] = span.request_id
        if span.trace_id:
            line["trace_id"] = span.trace_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(service: str, settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(_JsonFormatter(service))
    else:
        layout = f"%(asctime)s %(levelname)-7s {service:<7} %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("kvrelay", "kvrelay_router", "kvrelay_prefill", "kvrelay_decode"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
    has_access_log = settings.log_requests or settings.log_level == "debug"
    logging.getLogger(ACCESS_LOGGER).setLevel(logging.INFO if has_access_log else logging.WARNING)
