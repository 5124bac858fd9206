"""Servers as child processes on loopback, and Duolane as one of them."""

import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
import orjson
import psutil

from benchmarks.workloads import model_file
from duolane.server.loadgen.wire import Address

LOOPBACK = "127.0.0.1"

_PATIENCE_S = 600
_IDLE_WINDOW_S = 0.2
_IDLE_CORES = 0.11  # the kernel counts CPU time in ticks of 10 ms


@dataclass(frozen=True, slots=True)
class Server:
    address: Address
    process: psutil.Process

    def wait_until_idle(self) -> None:
        """A backlog or a compilation that went on would slow whatever is measured next."""
        give_up_s = time.monotonic() + _PATIENCE_S
        while time.monotonic() < give_up_s:
            before_s = self._cpu_s()
            time.sleep(_IDLE_WINDOW_S)
            if abs(self._cpu_s() - before_s) < _IDLE_CORES * _IDLE_WINDOW_S:
                return
        raise TimeoutError(f"The server at {self.address} is still busy after {_PATIENCE_S} s.")

    def pss_mib(self) -> float:
        return sum(process.memory_full_info().pss for process in self._tree()) / 2**20

    def _cpu_s(self) -> float:
        total_s = 0.0
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                total_s += sum(process.cpu_times()[:4])  # its own, and its ended children's
        return total_s

    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def free_address() -> Address:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return Address(*listener.getsockname())


@contextmanager
def running(
    command: Sequence[object], address: Address, ready_path: str, env: Mapping[str, object]
) -> Iterator[Server]:
    """Runs `command` until the block ends. The block starts once `ready_path` answers 200."""
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            list(map(str, command)),
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            if not _becomes_ready(process, f"http://{address}{ready_path}"):
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-20_000:]}")
            yield Server(address, process)
        finally:
            _stop(process)


def _becomes_ready(process: psutil.Popen, url: str) -> bool:
    give_up_s = time.monotonic() + _PATIENCE_S
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < give_up_s:
            with suppress(httpx.TransportError):
                if client.get(url).is_success:
                    return True
            time.sleep(0.05)
    return False


def _stop(process: psutil.Popen) -> None:
    try:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            process.terminate()
            process.wait(10)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever would not go, and its workers


@contextmanager
def duolane(
    data_dir: Path, *flags: object, cold: bool = False, key: str | None = None
) -> Iterator[Server]:
    """`cold` also hides the kernels that the OpenCL driver has cached for this user."""
    address = replace(free_address(), key=key)
    command = [Path(sys.executable).with_name("duolane"), "serve", "--host", address.host]
    command += ["--port", address.port, "--data-dir", data_dir, *flags]
    env = {"XDG_CACHE_HOME": data_dir.resolve() / "user-cache"} if cold else {}
    if key:
        data_dir.mkdir(parents=True, exist_ok=True)
        (data_dir / "keys").write_text(f"admin {key} models=* rate=1000000 priority=2")
        command += ["--api-keys", data_dir / "keys"]
    with running(command, address, "/v2/health/ready", {"DUOLANE_GRPC_PORT": 0, **env}) as server:
        yield server


@contextmanager
def duolane_serving(model: str, data_root: Path, key: str | None = None) -> Iterator[Server]:
    """Duolane with one tuned model. Each has its own folder, so that no other gets loaded."""
    with duolane(data_root / model, key=key) as server:
        upload(server, model, wait="tuned")
        server.wait_until_idle()
        yield server


def upload(
    server: Server,
    model: str,
    *,
    name: str | None = None,
    config: Mapping[str, Any] | None = None,
    wait: str | None = None,
) -> float:
    """Returns the seconds that it took."""
    return send_model(server, name or model, model_file(model).read_bytes(), config, wait)


def send_model(
    server: Server,
    name: str,
    model: bytes,
    config: Mapping[str, Any] | None = None,
    wait: str | None = None,
    tokenizer: bytes | None = None,
) -> float:
    answer = httpx.put(
        f"http://{server.address}/models/{name}",
        params={"wait": wait} if wait else {},
        headers={"authorization": f"Bearer {key}"} if (key := server.address.key) else {},
        files={"model": model} | ({"tokenizer": tokenizer} if tokenizer else {}),
        data={"config": orjson.dumps(config or {}).decode()},
        timeout=_PATIENCE_S,
        trust_env=False,
    )
    if not answer.is_success:
        raise RuntimeError(f"Uploading {name} gave {answer.status_code}: {answer.text}")
    return answer.elapsed.total_seconds()
