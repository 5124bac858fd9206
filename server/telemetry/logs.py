"""The log's two formats: lines for people, and JSON for collectors."""

import logging
from datetime import UTC, datetime

import orjson

from duolane.server.config import Settings

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))} | {
    ord("\n"): "\n    ",
    0x2028: "\\u2028",
    0x2029: "\\u2029",
}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        """Messages quote callers and models, who must not forge a line or steer a terminal."""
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
