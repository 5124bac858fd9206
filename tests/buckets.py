"""A real S3 server, SeaweedFS, on loopback, and a quick store for trying many orders of events."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from duolane.models.registry.store.base import Entry, StoreUnavailable
from tests.live import eventually

KEY, SECRET, BUCKET = "tester", "not-a-secret", "models"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")
_GRPC_OFFSET = 10_000


class Seaweed:
    def __init__(self, folder):
        self._folder, self._ports = folder, _free_ports(len(_PORTS))
        self.endpoint = f"http://127.0.0.1:{self._ports[-1]}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.endpoint,  # never asked, and not elsewhere if it were
            "NO_PROXY": "127.0.0.1",
        }
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": KEY, "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def new_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex}"

    def start(self):
        flags = {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",  # which spares it an election
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 100,
            "volume.minFreeSpace": "10MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.ip.bind": "127.0.0.1",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
            **dict(zip(_PORTS, self._ports, strict=True)),
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (self._folder / "weed.log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        eventually(self._takes_writes)

    def stop(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port + _GRPC_OFFSET}.sock"):
                leftover.unlink()

    @contextmanager
    def frozen(self):
        """It takes connections and never answers, which is the harder kind of outage."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _takes_writes(self):
        assert self._process.poll() is None, (self._folder / "weed.log").read_text()
        probe = f"http://127.0.0.1:{self._ports[2]}/buckets/{BUCKET}/probe"
        with suppress(httpx.TransportError, StoreUnavailable):
            # The filer makes the bucket. The first write through S3 may wait for volumes.
            is_made = httpx.put(probe, content=b"x", trust_env=False).is_success
            return is_made and open_bucket(self.new_url()).create("probe", b"x")


@contextmanager
def seaweed(folder):
    """While it runs, this process's own AWS variables name it too, and nothing else."""
    pytest.importorskip("obstore", reason="the s3 extra is not installed")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed: `make test-s3` installs it")
    server = Seaweed(folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.env.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def _free_ports(count):
    """Below the range that the kernel hands out, each with a free partner for gRPC."""
    while True:
        ports = random.sample(range(12_000, 22_000), count)
        with suppress(OSError), ExitStack() as stack:
            for port in (*ports, *(port + _GRPC_OFFSET for port in ports)):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return ports


def open_bucket(url):
    from duolane.models.registry.store.bucket import BucketStore

    return BucketStore(url)


class MemoryStore:
    def __init__(self):
        self._values = {}

    def create(self, key, value):
        return self._values.setdefault(key, ours := _stamped(value)) is ours

    def put(self, key, file):
        self._values[key] = _stamped(file.read_bytes())

    def has(self, key):
        return key in self._values

    def read(self, key):
        if key not in self._values:
            raise FileNotFoundError(key)
        return self._values[key][0]

    def stream(self, key):
        yield self.read(key)

    def listing(self, folder):
        prefix = f"{folder}/" if folder else ""
        return {key: each for key, (_, each) in self._values.items() if key.startswith(prefix)}

    def delete(self, key):
        self._values.pop(key, None)


def _stamped(value):
    return value, Entry(len(value), time.time(), uuid.uuid4().hex)
