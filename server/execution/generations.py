"""Runs the scheduler's steps on the workers, and hands each generation its tokens."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial
from math import ceil
from random import Random
from time import monotonic_ns
from typing import Literal, Protocol, TypeAlias, cast

import numpy as np
from msgspec import Struct

from duolane.backends.steps import NOTHING, TOKEN, Picks, Step
from duolane.models.errors import DuolaneError, WorkerFailed
from duolane.models.spec import Tensors
from duolane.server.background import Background
from duolane.server.execution.dispatcher import Dispatcher, RunTarget, request_ids
from duolane.server.execution.pool import WorkerPool
from duolane.server.execution.refusals import broken_promise
from duolane.server.execution.workers.faults import Crowded, Death
from duolane.server.scheduling.messages import Worker
from duolane.server.scheduling.sequences import StartStep, StepRoute, TokenSequence

Ending: TypeAlias = Literal["end_token", "max_tokens", "deadline"]

ANSWERING_NS = 3_000_000  # a deadline ends a generation this early, for the answer to be in time


class Generation(Struct, frozen=True):
    """What a caller asks for. A time of 0 is no promise."""

    prompt: Sequence[int]
    max_tokens: int
    end_tokens: Collection[int] = ()
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None
    alternatives: int | None = None  # how many beside each token's log-probability, if that at all
    first_token_ms: float = 0
    per_token_ms: float = 0
    deadline_ms: float = 0
    run_late: bool = False  # without its promises, if they cannot be made
    priority: int = 0  # of no effect: nothing waits that it could displace
    key: str = ""  # prefixes are shared only within one
    caller: str = ""


class Token(Struct, frozen=True):
    id: int
    logprob: float
    alternatives: Sequence[tuple[int, float]]
    made_ns: int


class Listener(Protocol):
    """Called on the event loop, and never before `start` has returned. It must not raise."""

    def on_token(self, token: Token) -> None:
        """Not called for an end token."""

    def on_end(self, ending: Ending | DuolaneError) -> None: ...


class Stream:
    """A generation that has been admitted."""

    def __init__(
        self, owner: "Generations", asked: Generation, sequence: TokenSequence, listener: Listener
    ) -> None:
        assert sequence.route
        self._owner = owner
        self.asked = asked
        self.sequence = sequence
        self.listener: Listener | None = listener  # until it has ended
        self.target = cast(RunTarget, sequence.route.decoding)
        # Its own, so that a seed gives the same text in any company.
        self.random = Random(asked.seed)
        self.timer: asyncio.Handle | None = None
        self.started_ns: int | None = None
        self.most_streams = 0  # in one step with it

    @property
    def made_tokens(self) -> int:
        return self.sequence.made_tokens

    @property
    def cached_tokens(self) -> int:
        return self.sequence.cached_tokens

    def cancel(self) -> None:
        """Free its place and its cache. Its listener hears nothing more."""
        self._owner.end(self, None)


class Generations:
    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher) -> None:
        self._loop = asyncio.get_running_loop()
        self._dispatcher = dispatcher
        self._streams: dict[TokenSequence, Stream] = {}
        self._background = Background()
        dispatcher.step_due.connect(self._start_step)
        for handle in pool.generating:
            handle.process.died.connect(partial(self._on_death, handle.worker))

    def start(
        self,
        model: int,
        routes: Sequence[StepRoute],
        asked: Generation,
        arrived_ns: int,
        listener: Listener,
    ) -> Stream:
        """Admit a generation, or raise why not."""
        first_ms = min(filter(None, (asked.first_token_ms, asked.deadline_ms)), default=0)
        sequence = TokenSequence(
            next(request_ids),
            model,
            list(asked.prompt),
            asked.max_tokens,
            arrived_ns,
            ceil(1e6 * first_ms),
            ceil(1e6 * asked.per_token_ms),
            asked.key,
            asked.caller,
            asked.end_tokens,
        )
        refused = self._dispatcher.admit(sequence, routes)
        deadline_ms = asked.deadline_ms
        if refused and asked.run_late:
            if refused.shortage == "first_token" and first_ms == deadline_ms:
                deadline_ms = 0  # it would end the answer before it began
            sequence.first_token_ns = sequence.per_token_ns = 0
            refused = self._dispatcher.admit(sequence, routes)
        if refused:
            raise broken_promise(refused, sequence)
        stream = self._streams[sequence] = Stream(self, asked, sequence, listener)
        if deadline_ms:
            left_ns = arrived_ns + 1e6 * deadline_ms - ANSWERING_NS - monotonic_ns()
            stream.timer = self._loop.call_later(left_ns / 1e9, self.end, stream, "deadline")
        self._dispatcher.start_due_runs()
        return stream

    def end(self, stream: Stream, ending: Ending | DuolaneError | None) -> None:
        listener, stream.listener = stream.listener, None
        if listener is None:
            return
        del self._streams[stream.sequence]
        if stream.timer:
            stream.timer.cancel()
        self._dispatcher.release(stream.sequence)
        if ending:
            listener.on_end(ending)

    def _start_step(self, step: StartStep) -> None:
        streams = [self._streams[sequence] for sequence in step.sequences]
        now_ns = monotonic_ns()
        for stream in streams:
            stream.started_ns = stream.started_ns or now_ns
            stream.most_streams = max(stream.most_streams, len(streams))
        inputs = _step_inputs(streams, step.counts)
        self._dispatcher.run_step(step, inputs._asdict(), partial(self._on_ran, streams, inputs))

    def _on_ran(
        self, streams: Sequence[Stream], inputs: Step, result: Tensors | DuolaneError
    ) -> list[int]:
        """Gives the scheduler the tokens. The listeners get them once the next step has begun."""
        if isinstance(result, Crowded):  # so that the callers' retries find room on the GPU
            self._background.start(result.make_room(0))
        if isinstance(result, DuolaneError):
            # The engine may have been loaded again, with an empty cache.
            self._fail(streams[0].target.worker, streams[0].target.runner, str(result))
            return []
        picks = Picks(**result)
        picked: list[int] = picks.tokens[:, 0].tolist()
        now_ns, made = monotonic_ns(), []
        for row, (stream, wanted) in enumerate(zip(streams, inputs.wanted.tolist(), strict=True)):
            if wanted != NOTHING:
                made.append((stream, _token(picks, row, picked[row], wanted, now_ns)))
        self._loop.call_soon(self._deliver, made)
        return picked

    def _deliver(self, made: Sequence[tuple[Stream, Token]]) -> None:
        for stream, token in made:
            if token.id in stream.asked.end_tokens:
                self.end(stream, "end_token")
            elif stream.listener:
                stream.listener.on_token(token)
                if stream.made_tokens == stream.asked.max_tokens:
                    self.end(stream, "max_tokens")

    def _on_death(self, worker: Worker, death: Death) -> None:
        self._fail(worker, None, f"A worker process {death.how}.")

    def _fail(self, worker: Worker, runner: int | None, why: str) -> None:
        for stream in list(self._streams.values()):
            target, route = stream.target, stream.sequence.route
            if route and target.worker == worker and runner in (None, target.runner):
                self._dispatcher.release(stream.sequence)
                route.cache.forget_contents()
                error = WorkerFailed(f"The generation was cut short. {why} Send it again.")
                self._loop.call_soon(self.end, stream, error)


def _step_inputs(streams: Sequence[Stream], counts: Sequence[int]) -> Step:
    tokens, starts, wanted, sampling = [], [], [], []
    blocks = np.zeros((len(streams), max([len(s.sequence.blocks) for s in streams])), np.int32)
    for row, (stream, count) in enumerate(zip(streams, counts, strict=True)):
        sequence, asked = stream.sequence, stream.asked
        end = sequence.computed + count
        tokens += sequence.tokens[sequence.computed : end]
        starts.append(sequence.computed)
        blocks[row, : len(sequence.blocks)] = sequence.blocks
        if end < len(sequence.tokens):
            wanted.append(NOTHING)
            sampling.append((0.0, 1.0, 0.0))
        else:
            wanted.append(TOKEN if asked.alternatives is None else asked.alternatives)
            sampling.append((asked.temperature, asked.top_p, stream.random.random()))
    return Step(
        np.array(tokens, np.int32),
        np.array(counts, np.int32),
        np.array(starts, np.int32),
        blocks,
        np.array(wanted, np.int32),
        np.array(sampling, np.float64),
    )


def _token(picks: Picks, row: int, id: int, wanted: int, now_ns: int) -> Token:
    if wanted == TOKEN:
        return Token(id, 0.0, (), now_ns)
    ids, (own, *logprobs) = picks.tokens[row, 1 : 1 + wanted].tolist(), picks.logprobs[row].tolist()
    return Token(id, own, list(zip(ids, logprobs, strict=False)), now_ns)
