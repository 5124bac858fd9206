"""Writes a generation's answer: whole at its end, or as an event for each token."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct, structs

from duolane.server.inference.body_process import Parse, Read
from duolane.server.inference.call import Call, Place
from duolane.server.inference.prompt import Lane, Prompt, Scored
from duolane.server.protocols import sla
from duolane.server.protocols.encoding import GAP, to_json_text
from duolane.server.protocols.openai.codec import RoutedCodec, other_task
from duolane.server.protocols.openai.completions import answers, logprobs
from duolane.server.protocols.openai.completions.answers import FinishReason
from duolane.server.protocols.openai.completions.body import (
    GenerationRequest,
    parse_chat,
    parse_completion,
)
from duolane.server.telemetry.generated import GenerationServed
from duolane.server.transport.events import EventStream, event
from duolane.server.transport.status import JSON, OK, Reply

QUICK_OBJECTS = 128  # checking more messages would hold the event loop for a millisecond

_DONE = event(b"[DONE]")


class GenerationCodec(RoutedCodec[GenerationRequest], ABC):
    """Reads as any routing codec does, and then writes as a `TokenCodec`."""

    _id_prefix: str
    _whole: Callable[..., Struct]
    _chunk: Callable[..., Struct]
    _new_logprobs: Callable[..., logprobs.Logprobs]
    _prompt: Prompt

    def __init__(self, events: EventStream) -> None:
        self._events = events
        self._logprobs: logprobs.Logprobs | None = None
        self._texts: list[str] = []  # of a whole answer
        self._characters = 0  # of the answer so far, counted only for logprobs
        self._is_first = True

    def parser(self, body: bytes) -> tuple[Parse, Place]:
        parse, place = super().parser(body)
        return parse, "process" if body.count(b"{") > QUICK_OBJECTS else place

    def reader(self, call: Call, body: bytes) -> tuple[Read, Place]:
        if not (language := call.deployment.interpreter.language):
            raise other_task(call, "generate text", "`generate`")
        assert isinstance(self._inputs, Prompt)
        first_ms, gap_ms = self._request.first_token_ms, self._request.per_token_ms
        pace = sla.pace_of(call.query, first_token_ms=first_ms, per_token_ms=gap_ms)
        self._prompt = structs.replace(self._inputs, **pace)
        if self._prompt.alternatives is not None:
            self._logprobs = self._new_logprobs(language.token_bytes)
        read = self._request, self._prompt
        return lambda *_: read, "here"

    def begin(self, call: Call, lane: Lane, fail: Callable[[Exception], None]) -> None:
        self._hold, self._is_streamed = call.hold, self._request.stream
        self._names = {
            "id": f"{self._id_prefix}-{call.record.id}",
            "created": int(time.time()),
            "model": self._request.model,
            "version": call.version,
        }
        if self._is_streamed:
            self._events.open(_lane_headers(lane), fail)
            # Most events differ only in their text, so what surrounds it is encoded once.
            self._before, self._after = self._event([self._part(GAP, False)]).split(b"\0")

    def add(self, text: str, token: Scored, characters: int) -> None:
        if not self._is_streamed:
            self._texts.append(text)
            kept_bytes = self._logprobs.add(token, characters) if self._logprobs else 0
            self._hold.add_answer(len(text) + kept_bytes)
        elif self._logprobs:
            self._logprobs.add(token, characters)
            self._characters = sent = self._characters + len(text)
            stop = self._prompt.stop  # which a token without a whole character may begin
            due = self._logprobs.take(lambda it: not stop or max(it.start + 1, it.end) <= sent)
            if text or due or self._is_first:
                self._send_part(text, due)
        elif self._is_first:
            self._send_part(text, None)
        elif text:
            self._events.send(self._before + to_json_text(text) + self._after)

    def finish(self, text: str, served: GenerationServed) -> Reply:
        text, rest = "".join([*self._texts, text]), None
        if self._logprobs:
            length, is_stopped = self._characters + len(text), served.ended_by == "stop"
            rest = self._logprobs.take(lambda entry: not is_stopped or entry.start < length)
        reason: FinishReason = "length" if served.ended_by in ("max_tokens", "deadline") else "stop"
        if self._is_streamed:
            events = self._event([self._part(text, self._is_first, rest, reason)], served=served)
            if (options := self._request.stream_options) and options.include_usage:
                events += self._event([], usage=_usage(served), served=served)
            return Reply(OK, b"", events + _DONE)
        if self._logprobs and not rest:
            rest = self._logprobs.join([])
        choices = [self._choice(text, rest, reason)]
        whole = self._whole(choices=choices, **self._names, usage=_usage(served), served=served)
        self._hold.keep_answer(len(body := to_json_text(whole)))
        return Reply(OK, JSON + _served_headers(served), body)

    def _send_part(self, text: str, due: Any) -> None:
        self._events.send(self._event([self._part(text, self._is_first, due)]))
        self._is_first = False

    def _event(self, choices: list[Struct], **more: Any) -> bytes:
        return event(to_json_text(self._chunk(choices=choices, **self._names, **more)))

    @abstractmethod
    def _part(
        self, text: Any, is_first: bool, logprobs: Any = None, reason: FinishReason | None = None
    ) -> Struct:
        """The choice in a chunk."""

    def _choice(self, text: str, logprobs: Any, reason: FinishReason) -> Struct:
        """The choice in a whole answer."""
        return self._part(text, True, logprobs, reason)


class ChatCodec(GenerationCodec):
    _parse = staticmethod(parse_chat)
    _id_prefix = "chatcmpl"
    _whole = staticmethod(partial(answers.ChatCompletion, object="chat.completion"))
    _chunk = staticmethod(partial(answers.ChatCompletionChunk, object="chat.completion.chunk"))
    _new_logprobs = logprobs.OfChat

    def _part(
        self, text: Any, is_first: bool, logprobs: Any = None, reason: FinishReason | None = None
    ) -> Struct:
        delta = answers.AssistantMessage(text, "assistant" if is_first else None)
        return answers.ChatChunkChoice(0, delta, logprobs, reason)

    def _choice(self, text: str, logprobs: Any, reason: FinishReason) -> Struct:
        return answers.ChatChoice(0, answers.AssistantMessage(text, "assistant"), logprobs, reason)


class CompletionCodec(GenerationCodec):
    _parse = staticmethod(parse_completion)
    _id_prefix = "cmpl"
    _whole = _chunk = staticmethod(partial(answers.TextCompletion, object="text_completion"))
    _new_logprobs = logprobs.OfCompletion

    def _part(
        self, text: Any, is_first: bool, logprobs: Any = None, reason: FinishReason | None = None
    ) -> Struct:
        return answers.CompletionChoice(0, text, logprobs, reason)


def _usage(served: GenerationServed) -> answers.GenerationUsage:
    prompt, made = served.prompt_tokens, served.completion_tokens
    details = answers.PromptDetails(served.cached_tokens)
    return answers.GenerationUsage(prompt, made, prompt + made, details)


def _lane_headers(lane: Lane) -> bytes:
    return "".join(f"x-duolane-{key}: {name}\r\n" for key, name in lane._asdict().items()).encode()


def _served_headers(served: GenerationServed) -> bytes:
    stages = (served.stages_ms | {"total": served.total_ms}).items()
    timing = ", ".join(f"{stage};dur={ms:.3f}" for stage, ms in stages)
    lane = _lane_headers(Lane(served.mode, served.backend, served.precision))
    return lane + f"server-timing: {timing}\r\n".encode()
