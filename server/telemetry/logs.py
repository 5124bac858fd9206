"""Setting up the log, as lines for people or as JSON for collectors, and the traces."""

import logging
import os
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import orjson

from duolane.models.errors import SetupError
from duolane.server.config import Settings

if TYPE_CHECKING:
    from duolane.server.telemetry.tracing import Tracing

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_OTEL_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))} | {
    ord("\n"): "\n    ",
    0x2028: "\\u2028",
    0x2029: "\\u2029",
}

log = logging.getLogger(__name__)


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        """Escape control characters, so that quoted input cannot forge a log line."""
        text = super().format(record)
        return text if text.isprintable() else text.translate(_CONTROLS)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """What was logged as `extra` becomes fields."""
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        try:
            return orjson.dumps(entry, default=str, option=orjson.OPT_UTC_Z).decode()
        except orjson.JSONEncodeError:  # half of a surrogate pair, as in a file's name
            texts = {k: str(v).encode(errors="backslashreplace").decode() for k, v in entry.items()}
            return orjson.dumps(texts | {"time": entry["time"]}, option=orjson.OPT_UTC_Z).decode()


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("duolane").setLevel(settings.log_level.upper())


def open_tracing(settings: Settings) -> "Tracing | None":
    """None unless an endpoint is set."""
    if not (settings.otlp_endpoint or any(map(os.environ.get, _OTEL_ENDPOINTS))):
        return None
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if "none" in exporters or (
        exporters and "otlp" not in exporters and not settings.otlp_endpoint
    ):
        log.info("No traces are sent: OTEL_TRACES_EXPORTER does not name otlp.")
        return None
    try:
        from duolane.server.telemetry.tracing import Tracing
    except ImportError as error:
        advice = "Traces need the `tracing` extra: in a clone, pip install '.[tracing]'."
        if settings.otlp_endpoint:
            raise SetupError(f"--otlp-endpoint is set. {advice}") from error
        # A cluster may give the variable to every pod, whether it can use it or not.
        log.warning("OTEL_EXPORTER_OTLP_ENDPOINT is ignored. %s", advice)
        return None
    log.info("Sending traces over OTLP/HTTP.")  # the address may hold a password
    return Tracing(settings.otlp_endpoint, settings.trace_ratio)
