"""Starts each peer on loopback, serving one workload. All but Infinity use the v2 protocol."""

import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.reference import CORES, Reference
from benchmarks.servers import Server, free_address, running
from benchmarks.workloads import model_file, text_files

_HERE = Path(__file__).parent
_ENVIRONMENT = _HERE.parent / ".peers"
_PYTHON = _ENVIRONMENT / "bin" / "python"
_VERSION = sysconfig.get_python_version()
_TRITON = _ENVIRONMENT / f"lib/python{_VERSION}/site-packages/pytriton/tritonserver"

INFINITY = _ENVIRONMENT / "infinity" / "bin" / "infinity_emb"

# A request's own timeout counts only where it shortens a default one.
TWO_PRIORITIES = """
    priority_levels: 2
    default_priority_level: 2
    default_queue_policy {
        timeout_action: REJECT
        default_timeout_microseconds: 60000000
        allow_timeout_override: true
    }
"""


@contextmanager
def triton(reference: Reference, max_batch: int, batcher: str = "") -> Iterator[Server]:
    """The wheel has no native ONNX backend, so ONNX Runtime runs in the Python one."""
    env = _environment(reference) | {
        # The embedded Python ignores PYTHONPATH. It takes the environment that is first on PATH.
        "PATH": f"{_PYTHON.parent}:{os.defpath}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    stub = _TRITON / "python_backend_stubs" / _VERSION / "triton_python_backend_stub"
    if not (_TRITON / "backends" / "python" / stub.name).exists():
        shutil.copy(stub, _TRITON / "backends" / "python")
    address = free_address()
    with tempfile.TemporaryDirectory() as repository:
        folder = Path(repository, reference.model)
        (folder / "1").mkdir(parents=True)
        (folder / "config.pbtxt").write_text(_triton_config(reference, max_batch, batcher))
        shutil.copy(_HERE / "triton_model.py", folder / "1" / "model.py")
        shutil.copy(_HERE / "served_model.py", folder / "1")
        command = [
            _TRITON / "bin" / "tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={_TRITON / 'backends'}",
            f"--http-address={address.host}",
            f"--http-port={address.port}",
            "--allow-grpc=false",
            "--allow-metrics=false",
        ]
        with running(command, address, "/v2/health/ready", env) as server:
            yield server


def mosec(
    reference: Reference, *, json: bool, max_batch: int = 1, queue: int = 1024
) -> AbstractContextManager[Server]:
    address = free_address()
    command = [_PYTHON, _HERE / "mosec_app.py", "--address", address.host, "--port", address.port]
    command += ["--capacity", queue, "--log-level", "error"]
    env = _environment(reference) | {"PEER_JSON": int(json), "PEER_MAX_BATCH": max_batch}
    return running(command, address, "/", env)


def fastapi(reference: Reference, *, json: bool) -> AbstractContextManager[Server]:
    address = free_address()
    command = [_PYTHON, "-m", "uvicorn", "fastapi_app:app", "--app-dir", _HERE]
    command += ["--host", address.host, "--port", address.port, "--no-access-log"]
    command += ["--loop", "uvloop", "--http", "httptools"]
    env = _environment(reference) | {"PEER_JSON": int(json)}
    return running(command, address, "/openapi.json", env)


@contextmanager
def infinity(model: str, max_batches: Mapping[str, int]) -> Iterator[Server]:
    """Its ONNX engine, which optimizes the file for itself. Each name has its own batch size."""
    address = free_address()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, model)  # a copy, because it writes beside the model
        folder.mkdir()
        for name, file in text_files(model).items():
            shutil.copy(file, folder / name)
        command = [INFINITY, "v2", "--host", address.host, "--port", address.port]
        command += ["--engine", "optimum", "--device", "cpu", "--pooling-method", "mean"]
        command += ["--no-trust-remote-code", "--log-level", "warning"]
        for name, size in max_batches.items():
            command += ["--model-id", folder, "--served-model-name", name, "--batch-size", size]
        env = {
            "DO_NOT_TRACK": 1,
            "INFINITY_ANONYMOUS_USAGE_STATS": 0,
            "HF_HUB_OFFLINE": 1,
            "INFINITY_HOME": scratch,
        }
        with running(command, address, "/health", env) as server:
            yield server


def _environment(reference: Reference) -> dict[str, object]:
    if not _TRITON.exists():
        sys.exit("The peers are not installed. Run `make peers`.")
    return {
        "PEER_MODEL": model_file(reference.model),
        # A second thread only gets in the way of a model that takes microseconds.
        "PEER_THREADS": 1 if reference.model == "tiny" else len(CORES),
        "OTEL_SDK_DISABLED": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _triton_config(reference: Reference, max_batch: int, batcher: str) -> str:
    ((name, tensor),) = reference.samples[0].items()
    output_dims = list(reference.expected[0].shape[1:])
    return f"""
        backend: "python"
        max_batch_size: {max_batch}
        input {{ name: "{name}", data_type: TYPE_FP32, dims: {list(tensor.shape[1:])} }}
        output {{ name: "{reference.output_name}", data_type: TYPE_FP32, dims: {output_dims} }}
        instance_group {{ count: 1, kind: KIND_CPU }}
        dynamic_batching {{ {batcher} }}
    """
