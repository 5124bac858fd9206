"""Requests, encoded before a run so that sending costs little, and the errors of sending one."""

import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self
from urllib.parse import quote, urlsplit

import orjson

from duolane.models.errors import BadInput, SetupError
from duolane.models.processing.raw_tensors import to_raw
from duolane.models.spec import DATATYPES, Tensors
from duolane.server.loadgen.arrivals import RequestClass

EncodedRequest = Sequence[bytes]  # in pieces, so that a large body is never copied
Parameters = Mapping[str, str | float]

_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    key: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None

    @classmethod
    def parse(cls, url: str, key: str | None = None, trust: ssl.SSLContext | None = None) -> Self:
        """`trust` is for https. Without it, the usual authorities are trusted."""
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme in _PORTS and parts.hostname and parts.path in ("", "/"):
                tls = (trust or ssl.create_default_context()) if parts.scheme == "https" else None
                return cls(parts.hostname, parts.port or _PORTS[parts.scheme], key, tls)
        raise BadInput(f"The URL {url!r} is not like http://HOST:PORT or https://HOST:PORT.")

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def get(address: Address, path: str) -> EncodedRequest:
    return [_head("GET", address, path, {})]


def post(
    address: Address, path: str, *body: bytes, headers: Parameters | None = None
) -> EncodedRequest:
    length = {"Content-Length": sum(map(len, body))}
    return [_head("POST", address, path, {**length, **(headers or {})}), *body]


def model_path(model: str) -> str:
    return f"/v2/models/{quote(model)}"


def infer(address: Address, model: str, inputs: Tensors, parameters: Parameters) -> EncodedRequest:
    """An Open Inference Protocol request with binary tensors both ways."""
    data = {name: to_raw(tensor) for name, tensor in inputs.items()}
    described = [
        {
            "name": name,
            "shape": tensor.shape,
            "datatype": DATATYPES[tensor.dtype],
            "parameters": {"binary_data_size": len(data[name])},
        }
        for name, tensor in inputs.items()
    ]
    header = orjson.dumps(
        {"inputs": described, "parameters": {"binary_data_output": True, **parameters}}
    )
    return post(
        address,
        f"{model_path(model)}/infer",
        header,
        *data.values(),
        headers={"Inference-Header-Content-Length": len(header)},
    )


def sla(request_class: RequestClass) -> Parameters:
    return {"deadline_ms": request_class.deadline_ms or 0, "priority": request_class.priority}


def _head(method: str, address: Address, path: str, headers: Parameters) -> bytes:
    if address.key:
        headers = {**headers, "Authorization": f"Bearer {address.key}"}
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {path} HTTP/1.1\r\nHost: {address}\r\n{fields}\r\n".encode()


def no_answer(url: str, error: Exception) -> SetupError:
    advice = (
        "Name the certificate of the server's authority with --ca-file."
        if "CERTIFICATE_VERIFY_FAILED" in str(error)
        else "Start `duolane serve`, or set --url, with https:// if the server has TLS."
    )
    return SetupError(f"No answer from {url}: {str(error).rstrip('.')}. {advice}")


def refusal(status: int, body: bytes) -> BadInput:
    try:
        reason = orjson.loads(body)["error"]
    except (ValueError, KeyError, TypeError):
        reason = body[:200].decode(errors="replace")
    advice = " Set DUOLANE_API_KEY or --api-key." if status == HTTPStatus.UNAUTHORIZED else ""
    return BadInput(f"The server answered {status}: {reason}{advice}")
