"""Duolane and Infinity as embedding services, and a client that sends them texts."""

import asyncio
import base64
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlencode

import numpy as np
import orjson

from benchmarks.figures import Figures
from benchmarks.peers import launch
from benchmarks.servers import Server, duolane, send_model
from benchmarks.workloads import text_files
from duolane.models.spec import Tensor
from duolane.server.loadgen import wire
from duolane.server.loadgen.client import ConnectionPool, TimedResponse, require_ok, run_loop

OURS = "Duolane"
BULK_TEXTS = 32  # in a request
BULK_CONNECTIONS = 4
CONFIG = {"text": {"max_tokens": 512, "pooling": "mean", "normalize": True}}

_JSON = {"Content-Type": "application/json"}
_PATIENCE_S = 600


class Service(Protocol):
    @property
    def server(self) -> Server: ...

    def request(self, texts: Sequence[str], **parameters: str | float) -> wire.EncodedRequest:
        """`parameters` are Duolane's. A service that has no such thing ignores them."""

    def embeddings(self, answers: Sequence[TimedResponse]) -> Tensor:
        """A row for each text of each answer."""


@dataclass(frozen=True, slots=True)
class Duolane:
    server: Server
    model: str

    @property
    def url(self) -> str:
        return f"{self.server.address.url}/models/{self.model}"

    def upload(self, wait: str | None = None) -> float:
        """Returns the seconds that it took."""
        files = text_files(self.model)
        model, tokenizer = files["model.onnx"].read_bytes(), files["tokenizer.json"].read_bytes()
        return send_model(self.server, self.model, model, CONFIG, wait, tokenizer)

    def request(self, texts: Sequence[str], **parameters: str | float) -> wire.EncodedRequest:
        path = f"/models/{self.model}/predict?{urlencode(parameters)}".removesuffix("?")
        return wire.post(self.server.address, path, orjson.dumps({"text": texts}), headers=_JSON)

    def embeddings(self, answers: Sequence[TimedResponse]) -> Tensor:
        results = (result for answer in answers for result in _body(answer)["results"])
        return np.array([result["embedding"] for result in results], np.float32)


@dataclass(frozen=True, slots=True)
class Infinity:
    server: Server
    model: str

    def request(self, texts: Sequence[str], **parameters: str | float) -> wire.EncodedRequest:
        # Base64 costs it less to write than JSON numbers do.
        body = orjson.dumps({"model": self.model, "input": texts, "encoding_format": "base64"})
        return wire.post(self.server.address, "/embeddings", body, headers=_JSON)

    def embeddings(self, answers: Sequence[TimedResponse]) -> Tensor:
        encoded = (each["embedding"] for answer in answers for each in _body(answer)["data"])
        return np.stack([np.frombuffer(base64.b64decode(each), np.float32) for each in encoded])


def start_duolane(
    data_dir: Path, options: Namespace, *, cold: bool = False
) -> AbstractContextManager[Server]:
    flags = () if options.tune_s is None else ("--tune-s", options.tune_s)
    return duolane(data_dir, *flags, cold=cold)


@contextmanager
def serving(
    model: str, texts: Sequence[str], options: Namespace, figures: Figures
) -> Iterator[tuple[Duolane, dict[str, Service]]]:
    """Duolane with the model tuned, and the installed peers at their best for `texts`."""
    with ExitStack() as stack:
        server = stack.enter_context(start_duolane(options.data_dir / f"text-{model}", options))
        ours = Duolane(server, model)
        ours.upload(wait="tuned")
        server.wait_until_idle()
        peers: dict[str, Service] = {}
        if not launch.INFINITY.exists():
            figures.note(f"{model}: Infinity is left out: `make infinity` installs it.")
        elif sizes := {f"batch-{size}": size for size in options.infinity_batches}:
            peer = stack.enter_context(launch.infinity(model, sizes))
            choices = [Infinity(peer, name) for name in sizes]
            peers["Infinity"] = best = _fastest(choices, texts)
            figures.note(
                f"{model}: Infinity ran its ONNX engine in batches of {sizes[best.model]}."
            )
        yield ours, peers


def _fastest(choices: Sequence[Infinity], texts: Sequence[str]) -> Infinity:
    return min(choices, key=lambda each: bulk_s(each, texts)) if len(choices) > 1 else choices[0]


def wait_until_quiet(*services: Service) -> None:
    """This also gives the threads of a bare engine the time to stop spinning."""
    for service in services:
        service.server.wait_until_idle()


def bulk_s(service: Service, texts: Sequence[str], **parameters: str) -> float:
    return elapsed_s(send(service, bulk_requests(service, texts, **parameters), BULK_CONNECTIONS))


def bulk_requests(
    service: Service, texts: Sequence[str], **parameters: str | float
) -> list[wire.EncodedRequest]:
    starts = range(0, len(texts), BULK_TEXTS)
    return [service.request(texts[start : start + BULK_TEXTS], **parameters) for start in starts]


def send(
    service: Service, requests: Sequence[wire.EncodedRequest], connections: int = 1
) -> list[TimedResponse]:
    return run_loop(send_each(service, requests, connections))


async def send_each(
    service: Service, requests: Sequence[wire.EncodedRequest], connections: int
) -> list[TimedResponse]:
    """Each connection takes the next request when its last is answered. Keeps their order."""
    answers: dict[int, TimedResponse] = {}
    upcoming = enumerate(requests)

    async def keep_asking(pool: ConnectionPool) -> None:
        for i, request in upcoming:
            answers[i] = await pool.ask(request)

    address = service.server.address
    async with asyncio.timeout(_PATIENCE_S), ConnectionPool(address, connections) as pool:
        await asyncio.gather(*(keep_asking(pool) for _ in range(connections)))
    return [require_ok(answers[i]) for i in range(len(requests))]


def elapsed_s(answers: Sequence[TimedResponse]) -> float:
    return max(answer.done_s for answer in answers) - min(answer.sent_s for answer in answers)


def served(answer: TimedResponse) -> dict[str, Any]:
    return _body(answer)["served"]


def who_served(answers: Sequence[TimedResponse]) -> str:
    """As in "opencl in the latency lane (12 requests)"."""
    counts = Counter(
        f"{each['backend']} in the {each['mode']} lane" for each in map(served, answers)
    )
    return ", ".join(f"{who} ({count} requests)" for who, count in counts.most_common())


def _body(answer: TimedResponse) -> dict[str, Any]:
    return orjson.loads(answer.body)
