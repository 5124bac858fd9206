"""What the inference protocols have in common."""

import itertools
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import monotonic_ns
from typing import Any, TypeAlias

from msgspec import Struct

from duolane.models.errors import BadInput
from duolane.models.spec import ModelSpec, TensorSpec
from duolane.server.auth.grant import Grant
from duolane.server.inference.body_reader import Intake
from duolane.server.inference.door import Call, Served, Service
from duolane.server.transport.budget import Hold
from duolane.server.transport.status import Reply

ID = "duolane.request_id"  # its key in the scope of a request to the control plane

_REQUEST_ID = re.compile(rb"[ -~]{1,200}")
_ID_PREFIX = os.urandom(6).hex().encode()
_ids = itertools.count(1)


class Incoming(Struct, frozen=True):
    query: Mapping[str, str]
    headers: Mapping[bytes, bytes]
    body: bytes
    intake: Intake
    grant: Grant
    hold: Hold


Handler: TypeAlias = Callable[[Service, Call, Incoming], Awaitable[Reply]]


def request_id(headers: Mapping[bytes, bytes]) -> bytes:
    """The caller's, if it is safe in a header and a log."""
    id = headers.get(b"x-request-id")
    return id if id and _REQUEST_ID.fullmatch(id) else b"%s-%d" % (_ID_PREFIX, next(_ids))


def select_outputs(spec: ModelSpec, names: Sequence[Any]) -> Sequence[TensorSpec]:
    """No names means all outputs."""
    if not names:
        return spec.outputs
    known = {tensor.name: tensor for tensor in spec.outputs}
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise BadInput(f"The model has no output {name!r:.150}. Its outputs are {list(known)}.")
    return [known[name] for name in dict.fromkeys(names)]


def served_headers(served: Served) -> list[tuple[bytes, bytes]]:
    timing = b"preprocess;dur=%.3f, queue;dur=%.3f, run;dur=%.3f, total;dur=%.3f" % (
        served["preprocess_ms"],
        served["queue_ms"],
        served["run_ms"],
        served["total_ms"],
    )
    return [
        (b"x-duolane-mode", served["mode"].encode()),
        (b"x-duolane-backend", served["backend"].encode()),
        (b"x-duolane-precision", served["precision"].encode()),
        (b"server-timing", timing),
    ]


def no_lane_headers(arrived_ns: int) -> list[tuple[bytes, bytes]]:
    timing = b"total;dur=%.3f" % ((monotonic_ns() - arrived_ns) / 1e6)
    return [
        (b"x-duolane-mode", b"none"),
        (b"x-duolane-backend", b"none"),
        (b"server-timing", timing),
    ]
