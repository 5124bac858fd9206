"""Records of requests that have ended, for the tests of what reads them."""

from duolane.backends.base import Device
from duolane.server.execution.dispatcher import Completion, RunTarget
from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.messages import Admitted, Request, Worker
from duolane.server.telemetry.record import Record, note_answers

DEVICE = Device("opencl", 0, "a processor", "cpu", "a driver", "cpu")
TARGET = RunTarget(Worker(0, "latency", "cpu"), 0, Estimator({1: 1}), device=DEVICE)


def answered(total_ns, allowed_ns=0):
    request = Request(0, 0, [TARGET], allowed_ns=allowed_ns)
    run = Completion([], request, TARGET, Admitted(TARGET, "tight", 0, 1), 1, 0, 1, 0, 1)
    record = Record("r", "m", 0, version=1, rows=1)
    note_answers([record], run, total_ns)
    return record


def failed(error, ended_ns):
    return Record("r", "m", 0, ended_ns=ended_ns, version=1, error=error)
