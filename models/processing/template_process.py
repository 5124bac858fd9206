"""The process that renders chat templates, with the settings and helpers that Transformers has.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or making a
terabyte of text. So the kernel limits this process's time and memory, and lets it open no file.
It reads a request from each line of its input, and writes a line for each.
"""

import json
import mmap
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_CPU_S = 1
MOST_BYTES = 256 << 20

_IMPORTED_LATE = ("jinja2.debug", "pprint", "textwrap", "encodings.unicode_escape")  # by Jinja


class _Refused(Exception):
    """The template itself objects to the messages."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: object) -> NoReturn:
    raise _Refused(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=32)
def _compile(source: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals["raise_exception"] = _refuse
    jinja.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return jinja.from_string(source)


def _answer(source: str, variables: dict[str, Any], longest: int) -> tuple[str, str]:
    """`text`, `refused` or `failed`, and then the text or the reason."""
    try:
        text = _compile(source).render(variables)
    except _Refused as error:
        return "refused", f"{error!s:.300}"
    except TemplateSyntaxError as error:
        return "failed", f"{error.message!s:.300} (line {error.lineno})"
    except MemoryError:
        _compile.cache_clear()  # a compiled template holds its constants
        return "failed", f"it needs over {MOST_BYTES >> 20} MiB of memory"
    except Exception as error:  # a template can raise any
        return "failed", f"{type(error).__name__}: {error!s:.300}"
    if len(text) > longest:
        return "failed", f"it makes {len(text)} characters, far more than the context holds"
    return "text", text


def _confine() -> None:
    for module in _IMPORTED_LATE:
        import_module(module)
    datetime.now()  # which reads the time zone's file
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + MOST_BYTES,) * 2)
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_CORE):
        resource.setrlimit(kind, (0, 0))


def main() -> None:
    _confine()
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)  # its signal ends the process
        print(json.dumps(_answer(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
