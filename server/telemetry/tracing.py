"""OpenTelemetry traces. Needs the `tracing` extra, and is imported only when they are wanted.

A request's spans are made afterwards, from the times that it has recorded anyway.
"""

import asyncio
import logging
import os
import random
import socket
import threading
from collections.abc import Mapping
from importlib.metadata import version
from time import monotonic_ns, time_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from duolane.models.errors import BadInput, DuolaneError
from duolane.server.execution.dispatcher import Completion
from duolane.server.inference.call import Call
from duolane.server.telemetry.recorder import Served
from duolane.server.telemetry.request_log import Subject

FLUSH_S = 3  # what a collector that is down may add to the time to stop
_PATH = "/v1/traces"

log = logging.getLogger(__name__)


class Tracing:
    """None, for either argument, leaves it to the OTEL_ variables."""

    def __init__(self, endpoint: str | None, ratio: float | None) -> None:
        ours = {
            "service.name": "duolane",
            "service.version": version("duolane"),
            "service.instance.id": socket.gethostname(),
        }
        self._provider = TracerProvider(
            sampler=None if ratio is None else DEFAULT_ON,
            resource=Resource.create(ours).merge(OTELResourceDetector().detect()),
            shutdown_on_exit=False,
        )
        self._ratio = 1 if ratio is None else ratio
        url = endpoint and endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("duolane")
        self._propagator = TraceContextTextMapPropagator()
        self._later = asyncio.get_running_loop().call_soon  # so that the answer is sent first
        if os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf") != "http/protobuf":
            log.warning("OTEL_EXPORTER_OTLP_PROTOCOL is ignored: traces are sent as http/protobuf.")

    def answered(self, subject: Subject, call: Call, done: Completion, served: Served) -> None:
        if self._may_trace(subject):
            self._later(self._trace_answer, subject, call, done, served, monotonic_ns())

    def failed(self, subject: Subject, error: DuolaneError) -> None:
        if self._may_trace(subject):
            self._later(self._trace_failure, subject, error, monotonic_ns())

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_S)

    def _may_trace(self, subject: Subject) -> bool:
        """Drawn here, since even a span that the SDK leaves out costs much of a small request."""
        return bool(subject.traceparent) or random.random() < self._ratio

    def _trace_answer(
        self, subject: Subject, call: Call, done: Completion, served: Served, ended_ns: int
    ) -> None:
        epoch_ns = time_ns() - monotonic_ns()
        if not (span := self._start(subject, served, epoch_ns)):
            return
        inside = trace.set_span_in_context(span)
        stage_ends_ns = {
            "receive": call.received_ns,
            "preprocess": call.received_ns + round(served["preprocess_ms"] * 1e6),
            "queue": done.started_ns,
            "run": done.ended_ns,
            "postprocess": ended_ns,
        }
        at_ns = call.arrived_ns
        for name, end_ns in stage_ends_ns.items():
            stage = self._tracer.start_span(name, inside, start_time=epoch_ns + at_ns)
            stage.end(epoch_ns + end_ns)
            at_ns = end_ns
        span.end(epoch_ns + ended_ns)

    def _trace_failure(self, subject: Subject, error: DuolaneError, ended_ns: int) -> None:
        epoch_ns = time_ns() - monotonic_ns()
        if span := self._start(subject, error.details, epoch_ns):
            span.set_attribute("error.type", error.code)
            if not isinstance(error, BadInput):  # by convention, the caller's span shows that one
                span.set_status(trace.StatusCode.ERROR, str(error))
            span.end(epoch_ns + ended_ns)

    def _start(
        self, subject: Subject, facts: Mapping[str, Any], epoch_ns: int
    ) -> trace.Span | None:
        """None if the request is not sampled."""
        parent = Context()
        if header := subject.traceparent:
            parent = self._propagator.extract({"traceparent": header.decode("latin-1")})
        name, started_ns = f"infer {subject.model}", epoch_ns + subject.arrived_ns
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=started_ns)
        if not span.is_recording():
            return None
        span.set_attributes({f"duolane.{k}": v for k, v in {**subject.facts, **facts}.items()})
        return span
