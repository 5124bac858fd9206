"""`duolane serve`. Its flags are the fields of Settings."""

import inspect
import logging
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from typer import Option

from duolane.server.config import Settings, read_settings
from duolane.server.telemetry.logs import configure_logs

log = logging.getLogger(__name__)


def serve(**flags: Any) -> None:
    """Serve models. Each flag is also a variable: --data-dir is DUOLANE_DATA_DIR."""
    settings = read_settings(**flags)
    configure_logs(settings)

    # Imported here so that the other commands start fast.
    from duolane.server import app

    try:
        from uvloop import run
    except ImportError:
        from asyncio import run  # type: ignore[assignment]

        log.warning("uvloop is not installed, so asyncio's own, slower event loop is used.")
    run(app.serve(settings))


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = field.annotation
    shown = False if field.default_factory or not field.default else str(field.default)
    option = Option(f"--{name.replace('_', '-')}", help=field.description, show_default=shown)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_FLAGS = [_flag(name, field) for name, field in Settings.model_fields.items()]
serve.__signature__ = inspect.Signature(_FLAGS)  # type: ignore[attr-defined]
serve.__annotations__ = {flag.name: flag.annotation for flag in _FLAGS}
