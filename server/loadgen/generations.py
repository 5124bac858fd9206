"""A load of generations: their lengths, their promises, and their requests."""

import re
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Annotated
from urllib.parse import quote

import msgspec
import orjson

from duolane.backends.base import HOST
from duolane.models.errors import BadInput
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import Lengths, Mix, PlannedRequest, RequestClass
from duolane.server.loadgen.client import ask
from duolane.server.loadgen.report import OK

DRAWN_LENGTHS = 4096
# Prompts are made of a vocabulary's first tokens, the commonest, but not of its special ones.
FIRST_TOKEN, LAST_TOKEN = 300, 8000

# The default promises, as multiples of the model's times when it is alone.
FIRST_TOKEN_TIMES, PER_TOKEN_TIMES = 5, 8

Ms = Annotated[float, msgspec.Meta(ge=1e-4, le=1e7)]
Rows = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1e7)]


class GenerationCosts(msgspec.Struct):
    """The `generation` of a model's description."""

    ms_by_streams: Annotated[dict[Rows, Ms], msgspec.Meta(min_length=1)]
    ms_per_prompt_token: _Share
    ms_per_cached_token: _Share = 0
    ms_per_prompt_pair: _Share = 0
    context: Rows = 1 << 20
    cache_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 26)] = 1 << 20
    vocabulary: int = LAST_TOKEN
    hardware: str = HOST

    @property
    def step_ms(self) -> float:
        return self.ms_by_streams[min(self.ms_by_streams)]

    def alone_ms(self, lengths: Sequence[Lengths]) -> float:
        """The mean time of these generations, each by itself."""
        times = (n.prompt * self.ms_per_prompt_token + n.answer * self.step_ms for n in lengths)
        return sum(times) / len(lengths)

    def fit(self, lengths: Sequence[Lengths]) -> list[Lengths]:
        """Cut what is longer than the model takes, the answer to half of that at most."""
        room = min(self.context, self.cache_tokens)
        answers = [max(1, min(n.answer, max(room // 2, room - n.prompt))) for n in lengths]
        return [Lengths(min(n.prompt, room - a), a) for n, a in zip(lengths, answers, strict=True)]

    def promise(
        self, mix: Mix, lengths: Sequence[Lengths], first_ms: float | None, gap_ms: float | None
    ) -> Mix:
        """Give each class these promises. None takes the default, and 0 is no promise."""
        if first_ms is None:
            prompt_ms = max(n.prompt for n in lengths) * self.ms_per_prompt_token
            first_ms = max(100, round(FIRST_TOKEN_TIMES * (prompt_ms + self.step_ms)))
        if gap_ms is None:
            gap_ms = max(40, round(PER_TOKEN_TIMES * self.step_ms))
        return [
            replace(each, first_token_ms=first_ms or None, per_token_ms=gap_ms or None)
            for each in mix or [RequestClass("generations", None)]
        ]


class LanguageProfile(msgspec.Struct):
    generation: GenerationCosts | None = None


def generation_costs(address: wire.Address, model: str) -> GenerationCosts | None:
    """None for a model that does not generate, or a server that is not Duolane."""
    answer = ask(address, wire.get(address, f"/models/{quote(model)}"))
    if answer.status != OK:
        return None
    return msgspec.json.decode(answer.body, type=LanguageProfile).generation


def draw_lengths(prompts: str, answers: str, seed: int) -> list[Lengths]:
    """From a count or a range of each, as in 128 or 32-256."""
    random, ranges = Random(f"lengths {seed}"), (_parse_range(prompts), _parse_range(answers))
    return [Lengths(*(random.randint(*each) for each in ranges)) for _ in range(DRAWN_LENGTHS)]


def _parse_range(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", text.strip()):
        least, most = int(match[1]), int(match[2] or match[1])
        if 0 < least <= most:
            return least, most
    raise BadInput(f"{text!r} is not a number of tokens, as in 128, or a range, as in 32-256.")


def completions(
    address: wire.Address,
    model: str,
    vocabulary: int,
    fields: wire.Parameters,
    arrivals: Sequence[PlannedRequest],
) -> list[wire.EncodedRequest]:
    """A streamed completion for each. No two prompts, in any run, share a cached prefix."""
    random, tokens = Random(), range(min(FIRST_TOKEN, vocabulary // 2), min(LAST_TOKEN, vocabulary))
    requests = []
    for arrival in arrivals:
        assert arrival.lengths
        request_class = arrival.request_class
        body = {
            "model": model,
            "prompt": random.choices(tokens, k=arrival.lengths.prompt),
            "max_tokens": arrival.lengths.answer,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "first_token_ms": request_class.first_token_ms or 0,
            "per_token_ms": request_class.per_token_ms or 0,
            **wire.sla(request_class),
            **fields,
        }
        json = {"Content-Type": "application/json"}
        requests.append(wire.post(address, "/v1/completions", orjson.dumps(body), headers=json))
    return requests
