"""GoogLeNet on a real server, with both lanes on the card."""

import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import httpx

from benchmarks.gpu_check.machine import catalog, kernel_device, session_device
from benchmarks.gpu_check.models import file_of, inputs_of, workload
from benchmarks.gpu_check.steps import BATCH, ON_TIME, RIGHT, TIGHT_ON_TIME, Lacking, Setup
from benchmarks.mixed import CONTENDERS, OURS, Run
from benchmarks.reference import Reference
from benchmarks.servers import Server, free_address, running, upload
from duolane.backends.base import HOST
from duolane.backends.catalog import NO_DEVICE
from duolane.backends.opencl.devices import AS_GPU
from duolane.server.loadgen import wire
from duolane.server.loadgen.client import closed_loop, solo_ms
from duolane.server.loadgen.report import OK, LoadReport

LOAD = 0.5  # as in benchmarks/mixed.py: the rate of requests times T
FEWEST_REQUESTS = 20
BULK_CONNECTIONS = 3  # so that a full batch is always waiting

_SERVE = "from duolane.server.cli.main import main; main()"


def mixed(setup: Setup) -> None:
    name, address, data = workload("googlenet"), free_address(), setup.scratch / "server"
    file_of(setup, "googlenet")
    flags, backends = _placement(setup)
    command = [sys.executable, "-P", "-c", _SERVE, "serve", "--host", address.host, *flags]
    command += ["--port", address.port, "--grpc-port", 0, "--data-dir", data, "--tune-s", 0]
    with running(command, address, "/v2/health/ready", {}) as server:
        # With the earlier steps' tuning and programs, the server need not compile anything.
        if (cache := catalog(setup).cache_dir).exists():
            shutil.copytree(cache, data / "cache", dirs_exist_ok=True)
        upload(server, name, config={"backends": backends, "max_batch": BATCH})
        _check_lanes(setup, server, reference := Reference(name), backends)

        unit_ms = solo_ms(address, reference.requests(address, {"mode": "latency"}))
        seconds = max(6 if setup.gpu else 0.5, FEWEST_REQUESTS / LOAD * unit_ms / 1000)
        run = Run(reference, unit_ms, LOAD, seconds, seed=0)
        label = f"The mixed workload, load {LOAD}, T = {unit_ms:.3g} ms at the client"
        _note(setup, label, run.on(server, CONTENDERS[OURS]))

        # From another process, or sending the batches would delay the tight requests' own client.
        batch = wire.infer(address, name, inputs_of(setup, "googlenet", BATCH), {})
        with ProcessPoolExecutor(1, get_context("spawn")) as other:
            bulk = [tuple(map(bytes, batch))]
            other.submit(closed_loop, address, bulk, 1, 0).result()  # it has started
            batches = other.submit(closed_loop, address, bulk, BULK_CONNECTIONS, run.seconds + 0.2)
            report = run.on(server, CONTENDERS[OURS])
            images = BATCH * sum(answer.status == OK for answer in batches.result())
        _note(setup, f"The same beside requests of {BATCH} images", report, images)


def _placement(setup: Setup) -> tuple[list[str], dict[str, str]]:
    """The flags and the config that put both lanes on the card, with the engines that reach it."""
    kernels = sessions = None
    with suppress(Lacking):
        kernels = kernel_device(setup)
    with suppress(Lacking):
        sessions = session_device(setup)
    if not (kernels or sessions):
        raise Lacking("Neither OpenCL nor ONNX Runtime runs on this GPU.")
    opencl = NO_DEVICE if not kernels else kernels.name if setup.gpu else AS_GPU
    flags = ["--opencl-device", opencl, "--cuda", "auto" if sessions and setup.gpu else "none"]
    return flags, {
        "latency": "opencl" if kernels else "onnxruntime",
        "throughput": "onnxruntime" if sessions else "opencl",
    }


def _check_lanes(
    setup: Setup, server: Server, reference: Reference, backends: dict[str, str]
) -> None:
    for mode in ("latency", "throughput"):
        reference.check(server.address, reference.requests(server.address, {"mode": mode}))
    url = f"http://{server.address}/models/{reference.model}"
    lanes = httpx.get(url, trust_env=False).json()["lanes"]
    told = "; ".join(
        f"{mode}: {lane['backend']} on {lane['device']}" for mode, lane in lanes.items()
    )
    places = {mode: (lane["backend"], lane["hardware"]) for mode, lane in lanes.items()}
    wanted = {mode: (backend, setup.hardware or HOST) for mode, backend in backends.items()}
    setup.check("The server's lanes", told, f"As configured. {RIGHT}", places == wanted)


def _note(setup: Setup, label: str, report: LoadReport, images: int | None = None) -> None:
    tight, relaxed = report.classes["tight"], report.classes["relaxed"]
    told = (
        f"On time: {tight.on_time_share:.1%} of {tight.sent} tight (3T), "
        f"{relaxed.on_time_share:.1%} of {relaxed.sent} relaxed (40T)"
    )
    if report.send_lag_ms:
        told += f". The client sent 99% within {report.send_lag_ms.p99:.2g} ms of their time"
    if images is not None:
        told += f". The batches made {images / report.seconds:,.0f} images/s"
    setup.race(label, told, TIGHT_ON_TIME, tight.on_time_share >= ON_TIME and images != 0)
