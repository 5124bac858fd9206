"""Renders a model's chat template. It is untrusted code, so template_process.py runs it."""

import atexit
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from duolane.models.config.generation import GenerateConfig
from duolane.models.errors import BadConfig, BadInput, WorkerFailed
from duolane.models.processing import template_process

Messages = Sequence[Mapping[str, str]]

SIMPLE_CHAT = [{"role": "user", "content": "Hello."}]
_LONGEST_TRIAL = 1 << 20  # characters
_INHERITED = ("PYTHON", "LD_", "HOME", "TZ")  # the rest of the environment may hold secrets


class _Renderer:
    """One process, for any template. It ends when its input closes, as at the server's death."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", template_process.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # so that Ctrl-C reaches only the server
            env={name: value for name, value in os.environ.items() if name.startswith(_INHERITED)},
        )

    def ask(self, *request: object) -> bytes:
        """Its answer, or nothing if it has ended."""
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        answer: bytes = self.process.stdout.readline()
        return answer if answer.endswith(b"\n") else b""

    def close(self) -> int:
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            pass
        return self.process.wait()


_idle: list[_Renderer] = []  # at most one for each thread that renders


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def render(config: GenerateConfig, messages: Messages, longest: int) -> str:
    """The prompt for the assistant's next message, of at most `longest` characters. It blocks."""
    outcome, text = _run(config, messages, longest)
    if outcome != "text":
        raise BadInput(f"The model's chat template {outcome} with these messages: {text}")
    return text


def check_template(config: GenerateConfig) -> None:
    """Raises BadConfig if the template fails on a simple chat. It blocks."""
    if config.chat_template is None:
        return
    outcome, text = _run(config, SIMPLE_CHAT, _LONGEST_TRIAL)
    if outcome == "failed":
        raise BadConfig(
            f"The chat template is broken: {text}. Correct `generate.chat_template`, or set it to "
            "null to serve only plain completions."
        )


def _run(config: GenerateConfig, messages: Messages, longest: int) -> tuple[str, str]:
    variables = config.template_tokens | {
        "messages": [dict(message) for message in messages],
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
    }
    renderer = _take()
    if answer := renderer.ask(config.chat_template, variables, longest):
        _idle.append(renderer)
        outcome, text = json.loads(answer)
        return outcome, text
    if (status := renderer.close()) == -signal.SIGPROF:
        return "failed", f"it runs for over {template_process.MOST_CPU_S} s"
    raise WorkerFailed(f"The process that renders chat templates ended with status {status}.")


def _take() -> _Renderer:
    while True:
        try:
            renderer = _idle.pop()
        except IndexError:
            return _Renderer()
        if renderer.process.poll() is None:
            return renderer
        renderer.close()
