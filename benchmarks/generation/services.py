"""The model in Duolane, and in llama.cpp's programs."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import httpx

from benchmarks.reference import CORES
from benchmarks.servers import Server, duolane, free_address, running

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "chat"
LLAMA = Path(__file__).parents[1] / ".peers" / "llama"

# For each: the peer's file, and what a request to Duolane adds.
PRECISIONS = {"16-bit": ("f16.gguf", {}), "8-bit": ("q8_0.gguf", {"precision": "int8"})}


def llama_command(program: str, precision: str, *arguments: object) -> list[str]:
    path, model = LLAMA / "build" / "bin" / program, LLAMA / PRECISIONS[precision][0]
    if not model.exists():
        raise SystemExit("Run `make llama-cpp` first.")
    return list(map(str, (path, "--model", model, "--threads", len(CORES), *arguments)))


def llama_server(precision: str, batch: int, slots: int = 8) -> AbstractContextManager[Server]:
    """A small `batch` cuts its prompts into chunks, between the tokens of other requests."""
    address = free_address()
    command = llama_command("llama-server", precision, "--host", address.host, "--offline")
    command += ["--port", address.port, "--parallel", slots, "--ctx-size", 2048 * slots]
    command += ["--batch-size", batch, "--ubatch-size", batch, "--cache-ram", 0]
    return running(command, address, "/health", {})


@contextmanager
def duolane_generating(data_root: Path) -> Iterator[Server]:
    """Duolane with the model and its 8-bit variant, both on our own engine."""
    with duolane(data_root / "generation") as server:
        command = Path(sys.executable).with_name("duolane")
        for arguments in (("push", NAME, f"hf:{HUB_NAME}"), ("quantize", NAME)):
            if not describe(server).get("variants"):
                subprocess.run([command, *arguments, "--url", server.address.url], check=True)
        server.wait_until_idle()
        for precision in PRECISIONS:
            if reason := engine(server, precision)["reason"]:
                raise RuntimeError(f"The {precision} model is not on our engine: {reason}")
        yield server


def describe(server: Server) -> dict[str, Any]:
    return httpx.get(f"{server.address.url}/models/{NAME}", trust_env=False).json()


def engine(server: Server, precision: str) -> dict[str, Any]:
    described = describe(server)
    variant = PRECISIONS[precision][1].get("precision")
    return (described["variants"][variant] if variant else described)["generation"]
