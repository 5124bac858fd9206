"""The servable for generations: a prompt in, and its answer out, token by token."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic_ns, thread_time_ns
from typing import Protocol, cast

from duolane.models.errors import (
    BadInput,
    DeadlineExceeded,
    DeadlineTooTight,
    DuolaneError,
    Overloaded,
)
from duolane.models.processing.language import Language
from duolane.models.processing.text_stream import TextStream
from duolane.server.deployments.generators import Generators
from duolane.server.deployments.loaded_model import Tally, Usage
from duolane.server.execution.generations import Ending, Generation, Stream, Token
from duolane.server.inference.call import Call, Responder
from duolane.server.inference.model import until_awake
from duolane.server.inference.preprocessing import Preprocessors
from duolane.server.inference.prompt import Chat, Lane, Prompt, Scored
from duolane.server.inference.submitter import allowed_ns, candidates
from duolane.server.scheduling.policy import PATIENCE_NS
from duolane.server.telemetry.generated import EndedBy, GenerationServed
from duolane.server.telemetry.generation_metrics import GenerationMetrics, ModelSeries
from duolane.server.telemetry.record import REPLICA
from duolane.server.telemetry.recorder import Recorder
from duolane.server.transport.status import Reply


class TokenCodec(Protocol):
    """What the codec of a generation has in place of `encode` and `reply`. Any of it may raise."""

    def begin(self, call: Call, lane: Lane, fail: Callable[[Exception], None]) -> None:
        """It is admitted. `fail` ends it with an error."""

    def add(self, text: str, token: Scored, characters: int) -> None:
        """`text` is what has become safe to send with this token, which may be nothing.

        `characters` is how many the token completes, sent or not. It is known only for logprobs.
        """

    def finish(self, text: str, served: GenerationServed) -> Reply:
        """`text` is what was held back. Gives the whole answer, or the end of a streamed one."""


class GenerationServable:
    def __init__(
        self,
        generators: Generators,
        preprocessors: Preprocessors,
        responder: Responder,
        recorder: Recorder,
        metrics: GenerationMetrics,
    ) -> None:
        self._generators = generators
        self._preprocessors = preprocessors
        self._responder = responder
        self._recorder = recorder
        self._metrics = metrics

    def submit(self, call: Call, prompt: Prompt) -> None:
        if call.sla.mode == "latency":
            raise BadInput("Text is generated in the throughput lane only. Leave `mode` out.")
        self._responder.continue_in_task(call, self._start(call, prompt))

    async def _start(self, call: Call, prompt: Prompt) -> None:
        language, config = call.deployment.interpreter.language, call.deployment.config.generate
        assert language and config  # the codec has checked
        first_ms = config.first_token_ms if prompt.first_token_ms is None else prompt.first_token_ms
        gap_ms = config.per_token_ms if prompt.per_token_ms is None else prompt.per_token_ms
        within_ns = min(filter(None, (round(first_ms * 1e6), allowed_ns(call))), default=0)
        if call.waking:
            await until_awake(call, within_ns)
        deployments = candidates(call, has_promise=bool(first_ms or gap_ms))
        ids = await self._tokenize(call, language, prompt, within_ns)
        max_tokens = language.answer_tokens(len(ids), prompt.max_tokens)
        if prompt.max_tokens is None:
            room = call.deployment.model.generators[0].cache_tokens - len(ids)
            max_tokens = max(1, min(max_tokens, room))
        generation = Generation(
            prompt=ids,
            max_tokens=max_tokens,
            end_tokens=() if prompt.ignores_end_tokens else config.end_tokens,
            temperature=prompt.temperature,
            top_p=prompt.top_p,
            seed=prompt.seed,
            alternatives=prompt.alternatives,
            first_token_ms=first_ms,
            per_token_ms=gap_ms,
            deadline_ms=allowed_ns(call) / 1e6,
            run_late=call.sla.run_late,
            priority=call.sla.priority,
            key=call.grant.key_id,
            caller=call.hold.caller,
        )
        series = self._metrics.of(call.record.model)
        answer = _Answer(call, generation, series, self._responder, self._recorder)
        call.record.ready_ns = monotonic_ns()
        for deployment in deployments:  # with `precision=auto`, the first that can promise it
            call.lease = deployment.leases.take(beside=call.lease)
            try:
                async with _in_time(call, within_ns):
                    stream = await self._generators.start(
                        deployment, generation, call.record.arrived_ns, answer
                    )
            except (DeadlineTooTight, Overloaded):
                if deployment is deployments[-1]:
                    raise
            else:
                answer.begin(stream, language, prompt.stop)
                return

    async def _tokenize(
        self, call: Call, language: Language, prompt: Prompt, within_ns: int
    ) -> Sequence[int]:
        if isinstance(source := prompt.source, list):
            return source
        times, size = call.deployment.handling.decoding, max(1, prompt.size)
        ids, spent_ns = await self._preprocessors.run(
            partial(_timed_ids, language, source),
            call.record.arrived_ns + (within_ns or PATIENCE_NS),
            times.usual_ns(size, call.record.received_ns),
            size,
        )
        times.note(size, spent_ns, monotonic_ns())
        return ids


@asynccontextmanager
async def _in_time(call: Call, within_ns: int) -> AsyncIterator[None]:
    """Limits the wait for a model that has left memory, whose room other streams may hold."""
    left_s = (call.record.arrived_ns + within_ns - monotonic_ns()) / 1e9
    try:
        async with asyncio.timeout(left_s if within_ns and not call.sla.run_late else None):
            yield
    except TimeoutError:
        raise DeadlineExceeded(
            "The model took longer than expected to come back into memory, so its first token "
            f"cannot come within {_ms(within_ns):g} ms. Send the request again."
        ) from None


def _timed_ids(language: Language, source: Chat | str) -> tuple[list[int], int]:
    started_ns = thread_time_ns()
    if isinstance(source, Chat):
        ids = language.chat_prompt(source.messages)
    else:
        ids = language.text_prompt(source)
    return ids, thread_time_ns() - started_ns


class _Answer:
    """Listens to one generation: hands its text to the codec, times it, and ends the call."""

    _stream: Stream
    _text: TextStream
    _unstopped: TextStream | None = None  # the same text with nothing held back

    def __init__(
        self,
        call: Call,
        generation: Generation,
        series: ModelSeries,
        responder: Responder,
        recorder: Recorder,
    ) -> None:
        self._call = call
        self._codec = cast(TokenCodec, call.codec)
        self._generation = generation
        self._series = series
        self._responder = responder
        self._recorder = recorder
        self._first_ns = self._last_ns = self._longest_gap_ns = 0

    def begin(self, stream: Stream, language: Language, stop: Sequence[str]) -> None:
        self._stream, self._call.work = stream, self
        target = stream.target
        lane = Lane(target.worker.mode, target.device.backend, target.precision)
        try:
            self._text = language.text_stream(self._generation.prompt, stop)
            if self._generation.alternatives is not None:
                self._unstopped = language.text_stream(self._generation.prompt, ())
            self._codec.begin(self._call, lane, self._fail)
        except Exception as error:
            self._fail(error)

    def on_token(self, token: Token) -> None:
        try:
            self._time_a_token()
            characters = len(self._unstopped.add(token.id)) if self._unstopped else 0
            self._codec.add(self._text.add(token.id), token, characters)
        except Exception as error:  # it must not reach the other generations of this step
            self._fail(error)
            return
        if self._text.is_stopped:
            self._stream.cancel()
            self._finish("stop")

    def on_end(self, ending: Ending | DuolaneError) -> None:
        if isinstance(ending, DuolaneError):
            self._responder.fail(self._call, ending)
            return
        if ending == "end_token":
            self._time_a_token()
        self._finish(ending)

    def cancel(self) -> None:
        """Its client has left."""
        self._stream.cancel()
        self._record(self._served("client"))

    def _fail(self, error: Exception) -> None:
        if self._call.on_end:
            self._stream.cancel()
            self._responder.fail(self._call, error)

    def _time_a_token(self) -> None:
        now_ns = monotonic_ns()
        if self._last_ns:
            self._series.gaps.observe(gap_ns := now_ns - self._last_ns)
            if gap_ns > self._longest_gap_ns:
                self._longest_gap_ns = gap_ns
        else:
            self._first_ns, wait_ns = now_ns, now_ns - self._call.record.arrived_ns
            prompt_tokens = len(self._generation.prompt)
            self._series.count_first_token(wait_ns, prompt_tokens, self._stream.cached_tokens)
        self._last_ns = now_ns

    def _finish(self, ended_by: EndedBy) -> None:
        call, on_end = self._call, self._call.on_end
        assert on_end
        try:
            text = self._text.finish()
            served = self._served("stop" if self._text.is_stopped else ended_by)
            reply = self._codec.finish(text, served)
        except Exception as error:
            self._responder.fail(call, error)
            return
        call.end()
        self._record(served)
        _count_usage(call.deployment.usage, served)
        on_end(reply)

    def _record(self, served: GenerationServed) -> None:
        record = self._call.record
        record.generated, record.ended_ns = served, monotonic_ns()
        self._series.count_end(served)
        self._recorder.generated(record)

    def _served(self, ended_by: EndedBy) -> GenerationServed:
        """A wait for a token that never came counts too, as far as it went."""
        record, asked, stream = self._call.record, self._generation, self._stream
        now_ns, target = monotonic_ns(), stream.target
        first_ns = self._first_ns or now_ns
        started_ns = min(max(stream.started_ns or now_ns, record.ready_ns), first_ns)
        first_ms, total_ms = _ms(first_ns - record.arrived_ns), _ms(now_ns - record.arrived_ns)
        gap_ms = _ms(max(self._longest_gap_ns, now_ns - (self._last_ns or now_ns)))
        is_cut = ended_by == "deadline"
        misses = {
            "slow_first_token": 0 < asked.first_token_ms < first_ms,
            "long_gap": 0 < asked.per_token_ms < gap_ms,
            "past_deadline": 0 < asked.deadline_ms < total_ms and not is_cut,
        }
        return GenerationServed(
            mode=target.worker.mode,
            backend=target.device.backend,
            device=target.device.name,
            precision=target.precision,
            batch_size=stream.most_streams,
            replica=REPLICA,
            ended_by=ended_by,
            prompt_tokens=len(asked.prompt),
            cached_tokens=stream.cached_tokens,
            completion_tokens=stream.made_tokens,
            first_token_ms=asked.first_token_ms,
            time_to_first_token_ms=first_ms,
            first_token_met=not misses["slow_first_token"],
            per_token_ms=asked.per_token_ms,
            longest_gap_ms=gap_ms,
            per_token_met=not misses["long_gap"],
            deadline_ms=asked.deadline_ms,
            total_ms=total_ms,
            deadline_met=not (is_cut or misses["past_deadline"]),
            receive_ms=_ms(record.received_ns - record.arrived_ns),
            preprocess_ms=_ms(record.ready_ns - record.received_ns),
            queue_ms=_ms(started_ns - record.ready_ns),
            prefill_ms=_ms(first_ns - started_ns),
            decode_ms=_ms(now_ns - first_ns),
            fallback=target.fallback,
            miss_cause=next(filter(misses.get, misses), None),
        )


def _count_usage(usage: Usage, served: GenerationServed) -> None:
    """For Triton's statistics, in which a generation is one run of one row."""
    run_ns = round(1e6 * (served.prefill_ms + served.decode_ms))
    usage.answers += 1
    usage.rows += 1
    usage.input_ns += round(1e6 * (served.receive_ms + served.preprocess_ms))
    usage.queue_ns += round(1e6 * served.queue_ms)
    usage.run_ns += run_ns
    usage.last_run_ns = monotonic_ns()
    runs = usage.batches.setdefault(1, Tally())
    runs.count += 1
    runs.ns += run_ns


def _ms(ns: int) -> float:
    return ns // 1000 / 1000
