"""An HTTP client that sends one request, an open loop or a closed loop of them.

It is written on httptools to use little CPU, since it may share the server's cores.
"""

import asyncio
import gc
import math
import resource
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, pairwise
from random import Random
from time import perf_counter
from typing import Self, cast

import orjson
from httptools import HttpParserError, HttpResponseParser

from duolane.models.errors import SetupError
from duolane.models.spec import TensorSpec
from duolane.server.loadgen.arrivals import PlannedRequest, RequestClass
from duolane.server.loadgen.report import NO_ANSWER, OK, RequestResult
from duolane.server.loadgen.wire import Address, EncodedRequest, get, model_path, no_answer, refusal

try:
    from uvloop import run as run_loop
except ImportError:
    from asyncio import run as run_loop  # type: ignore[assignment]

# Each planned request is drawn from those of its class.
RequestsByClass = Mapping[RequestClass, Sequence[EncodedRequest]]
Watcher = Callable[[Sequence[RequestResult]], None]

_TIMEOUT_S = 30.0  # for an answer that has no deadline
_GRACE_S = 1.0  # after a deadline, to tell a late answer from none
_WATCH_EVERY_S = 0.5
_OPENED_AHEAD = 64
_SOLO_S = 0.5


@dataclass(slots=True)
class TimedResponse:
    """An HTTP response, filled in as it arrives. The times are from `perf_counter`."""

    sent_s: float
    done_s: float = 0
    status: int = NO_ANSWER
    headers: dict[bytes, bytes] = field(default_factory=dict)  # names in lower case
    body: bytes = b""
    pieces_s: list[float] = field(default_factory=list)  # when each piece of the body came

    @property
    def latency_ms(self) -> float:
        return (self.done_s - self.sent_s) * 1000


Receiver = Callable[[TimedResponse], None]


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are the parser's callbacks."""

    _transport: asyncio.Transport
    _answer: TimedResponse

    def __init__(self, idle: dict["_Connection", None], connected: set["_Connection"]) -> None:
        self._idle = idle
        self._connected = connected
        self._parser = HttpResponseParser(self)
        self._receiver: Receiver | None = None

    def send(self, request: EncodedRequest, receiver: Receiver) -> None:
        self._answer, self._receiver = TimedResponse(perf_counter()), receiver
        self._transport.writelines(request)

    def close(self) -> None:
        self._idle.pop(self, None)
        self._connected.discard(self)
        self._transport.abort()
        self._deliver()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connected.add(self)
        self._idle[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        if self._receiver is None:  # nothing was asked, so the server is closing, as with a 408
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except HttpParserError:
            self.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._answer.headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._answer.body += body
        self._answer.pieces_s.append(perf_counter())

    def on_message_complete(self) -> None:
        self._answer.status = self._parser.get_status_code()
        if self._parser.should_keep_alive():
            self._idle[self] = None
            self._deliver()
        else:
            self.close()

    def _deliver(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver:
            self._answer.done_s = perf_counter()
            receiver(self._answer)


class ConnectionPool:
    """Opens `size` connections ahead of time, and another whenever all are busy.

    Every request's receiver is called exactly once, at the latest when the pool is left.
    """

    def __init__(self, address: Address, size: int) -> None:
        self._address = address
        self._size = size
        self._idle: dict[_Connection, None] = {}  # a stack that a closed connection can leave
        self._connected: set[_Connection] = set()
        self._connecting: dict[asyncio.Task[None], Receiver] = {}

    async def __aenter__(self) -> Self:
        try:
            for _ in range(self._size):
                await self._connect()
        except OSError as error:
            await self.__aexit__()
            raise no_answer(self._address.url, error) from error
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in list(self._connecting):
            task.cancel()
            self._give_up(task)
        for connection in list(self._connected):
            connection.close()

    def send(self, request: EncodedRequest, receiver: Receiver) -> None:
        if self._idle:
            self._idle.popitem()[0].send(request, receiver)
        else:
            self._connecting[asyncio.create_task(self._connect_and_send(request))] = receiver

    async def ask(self, request: EncodedRequest) -> TimedResponse:
        answers: asyncio.Queue[TimedResponse] = asyncio.Queue()
        self.send(request, answers.put_nowait)
        return await answers.get()

    async def _connect(self) -> None:
        await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self._idle, self._connected),
            self._address.host,
            self._address.port,
            ssl=self._address.tls,
        )

    async def _connect_and_send(self, request: EncodedRequest) -> None:
        task = cast("asyncio.Task[None]", asyncio.current_task())
        try:
            await self._connect()
        except OSError:
            self._give_up(task)
        else:
            self.send(request, self._connecting.pop(task))

    def _give_up(self, task: "asyncio.Task[None]") -> None:
        if receiver := self._connecting.pop(task, None):
            now_s = perf_counter()
            receiver(TimedResponse(sent_s=now_s, done_s=now_s))


def ask(address: Address, request: EncodedRequest) -> TimedResponse:
    async def run() -> TimedResponse:
        async with asyncio.timeout(_TIMEOUT_S), ConnectionPool(address, 1) as pool:
            return await pool.ask(request)

    with _timeout_as_error(address):
        return run_loop(run())


def closed_loop(
    address: Address, requests: Sequence[EncodedRequest], connections: int, seconds: float
) -> list[TimedResponse]:
    """Each connection sends its next request when the last is answered, and sends at least one."""
    answers: list[TimedResponse] = []
    upcoming = cycle(Random(0).sample(requests, len(requests)))

    async def keep_asking(pool: ConnectionPool, until_s: float) -> None:
        while True:
            answers.append(await pool.ask(next(upcoming)))
            if perf_counter() >= until_s:
                return

    async def run() -> None:
        async with (
            asyncio.timeout(seconds + _TIMEOUT_S),
            ConnectionPool(address, connections) as pool,
        ):
            until_s = perf_counter() + seconds
            await asyncio.gather(*(keep_asking(pool, until_s) for _ in range(connections)))

    with _timeout_as_error(address), _tuned_for_load():
        run_loop(run())
    return answers


def open_loop(
    address: Address,
    arrivals: Sequence[PlannedRequest],
    requests: RequestsByClass,
    watch: Watcher | None = None,
) -> list[RequestResult]:
    return send_as_planned(address, arrivals, draw_requests(requests, arrivals), watch)


def draw_requests(
    requests: RequestsByClass, arrivals: Sequence[PlannedRequest]
) -> list[EncodedRequest]:
    random = Random(0)
    return [random.choice(requests[arrival.request_class]) for arrival in arrivals]


def send_as_planned(
    address: Address,
    arrivals: Sequence[PlannedRequest],
    requests: Sequence[EncodedRequest],
    watch: Watcher | None = None,
) -> list[RequestResult]:
    """Sends each request at its time, whatever became of the earlier ones.

    `watch` is shown the results so far, twice a second.
    """
    with _tuned_for_load():
        return run_loop(_OpenLoop(arrivals, requests).run(address, watch))


def _patience_s(arrival: PlannedRequest) -> float:
    asked = arrival.request_class
    if asked.deadline_ms:
        return asked.deadline_ms / 1000 + _GRACE_S
    if not arrival.lengths:
        return _TIMEOUT_S
    first_s = asked.first_token_ms / 1000 + _GRACE_S if asked.first_token_ms else _TIMEOUT_S
    return first_s + arrival.lengths.answer * (asked.per_token_ms or 1000) / 1000


class _OpenLoop:
    def __init__(
        self, arrivals: Sequence[PlannedRequest], requests: Sequence[EncodedRequest]
    ) -> None:
        self._plan = list(zip(arrivals, requests, strict=True))
        self._timeout_s = max(map(_patience_s, arrivals), default=0)
        self._results: list[RequestResult] = []
        self._all_answered = asyncio.Event()
        self._start_s = 0.0

    async def run(self, address: Address, watch: Watcher | None) -> list[RequestResult]:
        async with ConnectionPool(address, _OPENED_AHEAD) as pool:
            watching = asyncio.create_task(self._keep_showing(watch))
            await self._send_all(pool)
            with suppress(TimeoutError):  # leaving the pool records the rest as unanswered
                await asyncio.wait_for(self._all_answered.wait(), self._timeout_s)
            watching.cancel()
        return self._results

    async def _send_all(self, pool: ConnectionPool) -> None:
        self._start_s = perf_counter()
        for arrival, request in self._plan:
            while (early_s := self._start_s + arrival.at_s - perf_counter()) > 0:
                # The loop's timers count whole milliseconds, and it would spin for a fraction.
                await asyncio.sleep(math.ceil(early_s * 1000) / 1000)
            if early_s < -0.002:  # catching up must not keep answers from being read
                await asyncio.sleep(0)
            pool.send(request, partial(self._record, arrival))

    def _record(self, arrival: PlannedRequest, answer: TimedResponse) -> None:
        planned_s = self._start_s + arrival.at_s
        lane = answer.headers.get(b"x-duolane-mode")
        result = RequestResult(
            arrival,
            answer.status,
            latency_ms=(answer.done_s - planned_s) * 1000,
            lane=lane.decode() if lane else None,
            send_lag_ms=(answer.sent_s - planned_s) * 1000,
            precision=answer.headers.get(b"x-duolane-precision", b"").decode() or None,
        )
        if arrival.lengths and answer.status == OK:
            result = _as_stream(result, answer, planned_s)
        self._results.append(result)
        if len(self._results) == len(self._plan):
            self._all_answered.set()

    async def _keep_showing(self, watch: Watcher | None) -> None:
        while watch:
            await asyncio.sleep(_WATCH_EVERY_S)
            watch(self._results)


def _as_stream(result: RequestResult, answer: TimedResponse, planned_s: float) -> RequestResult:
    """One that does not reach its last event was cut short by an error, and is no answer."""
    if b'\ndata: {"error"' in b"\n" + answer.body or not answer.body.endswith(b"[DONE]\n\n"):
        return replace(result, status=NO_ANSWER)
    gaps_s = [later - earlier for earlier, later in pairwise(answer.pieces_s)]
    first_ms = (answer.pieces_s[0] - planned_s) * 1000
    return replace(result, first_token_ms=first_ms, longest_gap_ms=1000 * max(gaps_s, default=0))


@contextmanager
def _tuned_for_load() -> Iterator[None]:
    """Allow a socket for each waiting request, and stop the GC, whose pauses look like latency."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def _timeout_as_error(address: Address) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise SetupError(f"{address.url} gave no answer in {_TIMEOUT_S:g} s.") from None


def input_specs(address: Address, model: str) -> list[TensorSpec]:
    answer = require_ok(ask(address, get(address, model_path(model))))
    try:
        return [
            TensorSpec(
                spec["name"],
                spec["datatype"],
                None if spec.get("shape") is None else tuple(spec["shape"]),
            )
            for spec in orjson.loads(answer.body)["inputs"]
        ]
    except (ValueError, KeyError, TypeError):
        raise SetupError(f"{address.url} does not speak the v2 inference protocol.") from None


def solo_ms(address: Address, requests: Sequence[EncodedRequest]) -> float:
    """The median latency with one request at a time, after each was sent once to warm up."""
    for request in requests:
        require_ok(ask(address, request))
    answers = closed_loop(address, requests, connections=1, seconds=_SOLO_S)
    return statistics.median(require_ok(answer).latency_ms for answer in answers)


def require_ok(answer: TimedResponse) -> TimedResponse:
    if answer.status == OK:
        return answer
    if answer.status == NO_ANSWER:
        raise SetupError(
            "The server closed the connection without an HTTP answer. If it has TLS, use https."
        )
    raise refusal(answer.status, answer.body)
