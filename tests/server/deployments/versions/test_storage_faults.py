"""Crashes, full disks and damaged files, on a real server."""

import hashlib
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from duolane.backends.opencl import cache as opencl_cache
from tests import live
from tests.live import assert_error, eventually, running
from tests.onnx_models import assert_matches, mlp, normal, scale
from tests.uploads import with_external_data, zipped

CPU_ONLY = ("--opencl-device", "none")
ONES = {"x": [[1, 1, 1]]}


def factor(server, name):
    return server.answer(name, ONES)["outputs"]["y"][0][0]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def records(data, kind, name):
    return sorted((data / "store" / kind / hashlib.sha256(name.encode()).hexdigest()).iterdir())


def replace(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


@pytest.mark.slow
def test_after_kill_9_in_an_upload_what_was_acknowledged_is_whole_and_nothing_else_shows(tmp_path):
    data = tmp_path / "data"

    def kill_once(server, check):
        eventually(check)
        server.process.kill()

    with running(data, *CPU_ONLY) as server, ThreadPoolExecutor() as pool:
        server.upload("k", scale(2))
        with socket.create_connection(("127.0.0.1", server.port)) as half_sent:
            head = b"PUT /models/half HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"
            half_sent.sendall(head + scale(9).SerializeToString())
            eventually(lambda: any(path.stat().st_size for path in (data / "staging").iterdir()))
            # With the lane held, this one is stored as a file and examined, and cannot get warm.
            server.workers()[1].suspend()
            warming = pool.submit(server.send_model, "k", scale(3))
            kill_once(server, lambda: len(list(data.glob("cache/models/*/*"))) == 2)
        assert warming.exception()

    with running(data, *CPU_ONLY) as server:
        [model] = server.get("/models").json()["models"]
        assert (model["name"], model["versions"], factor(server, "k")) == ("k", [1], 2)
        assert [path.name for path in data.glob("store/blobs/*")] == [model["sha256"]]
        assert not any((data / "staging").iterdir())
        assert server.send_model("k", scale(4)).status_code == 201
        assert server.send_model("late", scale(5), wait="none").status_code == 202
        server.process.kill()

    with running(data, *CPU_ONLY) as server:
        assert [factor(server, name) for name in ("k/versions/1", "k", "late")] == [2, 4, 5]
        assert server.get("/models/k/file").content == scale(4).SerializeToString()


@contextmanager
def small_disk(folder, monkeypatch):
    """Servers find 24 MiB at `folder`. Gives the path by which this process reaches it."""
    folder.mkdir()
    script = f"mount -t tmpfs -o size=24m none '{folder}' && echo mounted && exec cat"
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine lets no user mount a tmpfs")
        enter = f"nsenter -t {holder.pid} -U -m --preserve-credentials '{live.DUOLANE}'"
        (wrapper := folder.with_name("enter")).write_text(f'#!/bin/sh\nexec {enter} "$@"\n')
        wrapper.chmod(0o755)
        monkeypatch.setattr(live, "DUOLANE", wrapper)
        yield Path(f"/proc/{holder.pid}/root{folder}")


def fill(disk, but=0):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while filler.write(bytes(1 << 20)):
            pass
    with (disk / "filler").open("ab") as filler:
        filler.truncate(filler.tell() - but)


@pytest.mark.slow
def test_a_full_disk_refuses_changes_loses_nothing_and_can_be_freed(tmp_path, monkeypatch):
    data = tmp_path / "data"
    with small_disk(data, monkeypatch) as disk:
        with running(data, *CPU_ONLY) as server:
            server.upload("k", scale(2))
            server.upload("big", mlp(512, 512, 4))
            server.put("/models/big/aliases/a", json={"version": 1}).raise_for_status()
            before = contents(disk / "store")
            # A page at a time, so that each of an upload's writes is the one that fails.
            for pages in range(20):
                fill(disk, but=pages * 4096)
                if (response := server.send_model("k", scale(3))).is_success:
                    break
                assert_error(response, 507, "storage_full")
                assert contents(disk / "store") == before and factor(server, "k") == 2
            assert pages > 3 and response.json()["version"] == 2
            fill(disk)
            assert_error(
                server.put("/models/k/aliases/a", json={"version": 1}), 507, "storage_full"
            )
            server.process.kill()

        with running(data, *CPU_ONLY) as server:
            assert [factor(server, name) for name in ("k/versions/1", "k")] == [2, 3]
            fill(disk)
            assert server.delete("/models/big").status_code == 200
            assert server.upload("k", scale(4))["version"] == 3


@pytest.mark.slow
def test_a_damaged_file_record_or_routing_costs_only_its_model_and_can_be_mended(tmp_path):
    data = tmp_path / "data"
    with running(data, *CPU_ONLY) as server:
        server.upload("sound", scale(2))
        blob = server.upload("file", scale(3))["sha256"]
        server.upload("record", scale(2), {"max_batch": 16})
        server.upload("routing", scale(2))
        server.put("/models/routing/aliases/default", json={"version": 1}).raise_for_status()
        server.upload("routing", scale(4))
    # Each is still well-formed, and would give other answers.
    replace(data / "store/blobs" / blob, b"\x00\x00\x40\x40", b"\x00\x00\x40\x41")
    replace(records(data, "versions", "record")[0], b":16", b":17")
    replace(records(data, "routing", "routing")[0], b'"1"', b'"2"')

    with running(data, *CPU_ONLY) as server:
        assert factor(server, "sound") == 2 and factor(server, "routing/versions/2") == 4
        for name in ("file", "record", "routing"):
            assert_error(server.predict(name, ONES), 503, "not_ready", "damaged")
        for name in ("file", "record"):
            assert server.get(f"/models/{name}").json()["state"] == "failed"
            assert_error(server.get(f"/models/{name}/file"), 503, "not_ready", "damaged")

        assert server.upload("file", scale(3))["version"] == 1
        assert server.delete("/models/record/versions/1").status_code == 200
        assert server.upload("record", scale(2))["version"] == 2
        server.put("/models/routing/aliases/default", json={"version": 1}).raise_for_status()
        assert [factor(server, name) for name in ("file", "record", "routing")] == [3, 2, 2]


def scramble(path):
    """Keeps the size, and the head by which a file's kind is told."""
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(byte ^ 0x55 for byte in content[middle:]))


@pytest.mark.slow
def test_a_damaged_cache_costs_only_a_recompile(tmp_path, monkeypatch):
    data, network, inputs = tmp_path / "data", mlp(8, 16, 4), {"x": normal(1, 8)}
    cache = data / "cache"
    model, weights = with_external_data(mlp(8, 16, 4))
    upload = zipped({"model.onnx": model, "weights.bin": weights})

    def check(server):
        for mode, backend in (("latency", "opencl"), ("throughput", "onnxruntime")):
            answer = server.answer("net", inputs, mode=mode)
            assert answer["served"]["backend"] == backend
            assert_matches(answer["outputs"], network, inputs)

    def damage(pattern):
        files = [path for path in cache.glob(pattern) if path.is_file()]
        assert files
        for path in files:
            scramble(path)

    with running(data) as server:
        server.upload("net", upload, {"backends": {"latency": "opencl"}})
        # The worker's kernels stay on disk for as long as their plan does.
        monkeypatch.setattr(opencl_cache, "SPARE_ENTRIES", 0)
        opencl_cache.trim(cache)
        (worker := server.worker("latency")).suspend()
        damage("pocl/**/*")
        worker.kill()
        eventually(lambda: server.metric("duolane_worker_deaths_total"))
        eventually(lambda: server.predict("net", inputs, mode="latency").is_success)
        check(server)
        assert server.metric("duolane_worker_deaths_total") == 1

    damage("pocl/**/*")
    with running(data) as server:
        check(server)
        assert "they are damaged" not in server.log  # the plan was sound, so nothing was compiled

    damage("models/*/linked/*.weights")
    damage("models/*/*/plan/program.bin")
    damage("programs/*")
    with running(data) as server:
        check(server)
        assert server.log.count("they are damaged") == 2
