"""A tiny language model on a server, and requests to it as bytes."""

import json
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import openai

from tests.live import NO_OPENCL
from tests.models.decoders import decoder_form
from tests.wire import head

CONTEXT = 8192
HELLO = [{"role": "user", "content": "hello"}]
# It goes on for much longer than a test waits.
ENDLESS = {"prompt": "the cat", "max_tokens": CONTEXT - 16, "ignore_eos": True, "stream": True}


@cache
def talker_files():
    with tempfile.TemporaryDirectory() as folder:
        return decoder_form(Path(folder), context=CONTEXT, generate={"cache_tokens": 4 * CONTEXT})


def upload_talker(server, name, **generate):
    """On ONNX Runtime, which spares a compilation. Uploads to one server share a loaded model."""
    config = json.loads(talker_files()["config"])
    config["generate"] |= generate
    config["backends"] = NO_OPENCL["backends"] | {"throughput": "onnxruntime"}
    files = talker_files() | {"config": json.dumps(config).encode()}
    response = server.post(f"/models/{name}", files=files)
    assert response.is_success, response.text
    return name


@contextmanager
def steps_held(server):
    """Freeze the worker that generates."""
    worker = server.worker("generation")
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def openai_client(server, key="none", **options):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, **options)


def completion_request(model, extra="", **fields):
    body = json.dumps({"model": model, **fields}).encode()
    return head("/v1/completions", len(body), extra=extra) + body


def events_in(body):
    """The JSON of each event, and `[DONE]` as it is."""
    *events, rest = body.decode().split("\n\n")
    assert rest == "" and all(event.startswith("data: ") for event in events)
    return [event if event == "[DONE]" else json.loads(event) for event in (e[6:] for e in events)]
