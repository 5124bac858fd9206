"""What the request log and traces cost: the server process's CPU time for a tiny request."""

import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.figures import Figures, flags, in_turn
from benchmarks.reference import Reference
from benchmarks.servers import LOOPBACK, Server, duolane, upload
from duolane.server.loadgen.client import closed_loop, require_ok

PLAIN = "metrics only"
CONNECTIONS = 32


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


def main() -> None:
    options = flags("monitoring", __doc__, rounds=5, seconds=1).parse_args()
    reference = Reference("tiny")
    figures = Figures(options.json, "Setting")
    with ExitStack() as stack:
        sink = stack.enter_context(ThreadingHTTPServer((LOOPBACK, 0), _Sink))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        traces = ("--otlp-endpoint", f"http://{LOOPBACK}:{sink.server_port}")
        settings = {
            PLAIN: (),
            "every request logged as JSON": ("--log-requests", "--log-format", "json"),
            "1% traced": (*traces, "--trace-ratio", 0.01),
            "all traced": traces,
        }
        servers = {}
        for number, (name, more) in enumerate(settings.items()):
            folder = options.data_dir / f"monitoring-{number}"
            servers[name] = server = stack.enter_context(duolane(folder, "--tune-s", 0, *more))
            upload(server, reference.model)
            reference.check(server.address, reference.requests(server.address, {}))
        for round_ in range(options.rounds):
            cpu_us = {
                name: _cpu_us(servers[name], reference, options.seconds)
                for name in in_turn(servers, round_)
            }
            for name, us in cpu_us.items():
                figures.add((name,), {"CPU, us": us, f"times {PLAIN}": us / cpu_us[PLAIN]})
    print(figures.markdown())


def _cpu_us(server: Server, reference: Reference, seconds: float) -> float:
    requests = reference.requests(server.address, {})
    before_s = sum(server.process.cpu_times()[:2])
    answers = list(map(require_ok, closed_loop(server.address, requests, CONNECTIONS, seconds)))
    server.wait_until_idle()
    return 1e6 * (sum(server.process.cpu_times()[:2]) - before_s) / len(answers)


if __name__ == "__main__":
    main()
