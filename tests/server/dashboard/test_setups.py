"""The pages behind a proxy, and on a machine with a GPU."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest
from playwright.sync_api import expect

from duolane.backends.base import Device
from duolane.server.dashboard import machine
from duolane.server.execution.pool import WorkerHandle
from duolane.server.scheduling.messages import Worker
from tests.browser import drop, press, region, rewritten, run_copied, visit
from tests.live import at_once
from tests.onnx_models import scale

pytestmark = pytest.mark.slow

PREFIX = "/team/duolane"


@contextmanager
def proxy_to(server):
    """Passes on what is under PREFIX, without it, and answers 404 to the rest."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path, headers = self.path.removeprefix(PREFIX), dict(self.headers)
            answer = server.request(self.command, path, content=body, headers=headers)
            with suppress(ConnectionError):  # the page gives up requests that it no longer needs
                self.send_response_only(answer.status_code)
                for header in answer.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{proxy.server_port}")
        finally:
            proxy.shutdown()


def test_every_page_works_under_a_path_prefix(server, browser):
    files = {
        "prefixed.onnx": scale(4).SerializeToString(),
        "config.json": b'{"backends": {"latency": "onnxruntime"}}',
    }
    with proxy_to(server) as proxy, visit(browser, proxy, f"{PREFIX}/") as page:
        expect(region(page, "Devices")).to_be_visible()
        docs = page.get_by_role("link", name="API", exact=True)
        assert docs.evaluate("link => link.pathname") == f"{PREFIX}/docs"
        page.get_by_role("navigation").get_by_role("link", name="Models").click()
        drop(page.locator(".drop"), files)
        press(page, "Upload")
        page.get_by_role("link", name="Version 1 of prefixed").click()
        expect(page.locator(".layer").first).to_be_visible()
        page.locator(".heading").get_by_role("link", name="Try it").click()
        page.get_by_label("Deadline in ms").fill("0")
        press(page, "Send")
        expect(region(page, "Answer")).to_contain_text("2, 2, 2")
        line = region(page, "The same request").locator("code").inner_text()
        assert f"{PREFIX}/models/" in line and "[[2.0,2.0,2.0]]" in run_copied(line)


def test_a_gpu_shows_its_own_memory_or_that_it_does_not_tell(server, browser, monkeypatch):
    def handle(id, name, place):
        device = Device("onnxruntime", id, name, "gpu", "a driver", place, True)
        worker, process = Worker(id, "latency", place), Mock(processes=list)
        return WorkerHandle(worker, process, device)

    handles = [handle(0, "Telling", "pci:0000:3b:00"), handle(1, "Silent", "pci:0000:5e:00")]
    monkeypatch.setattr(machine, "gpu_memory", lambda: {"pci:0000:3b:00": (20 << 30, 80 << 30)})
    pool = SimpleNamespace(
        handles=handles, latency=handles, throughput=(), boards=(), generating=()
    )
    measure = machine.Machine(pool).hardware
    [hardware] = at_once([lambda: asyncio.run(measure())])  # Playwright has this thread's loop

    with (
        visit(browser, server, "/#/models") as page,
        rewritten(
            page, "**/live*", lambda news: news.update(hardware=msgspec.to_builtins(hardware))
        ),
    ):
        page.get_by_role("link", name="Overview").click()
        telling, silent = (region(page, "Devices").locator(".stack .stack").nth(i) for i in (0, 1))
        expect(telling).to_contain_text("TellingGPU")
        expect(telling).to_contain_text("Memory20 GiB of 80 GiB")
        expect(silent).to_contain_text("Memorynot reported")
