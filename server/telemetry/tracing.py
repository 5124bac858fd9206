"""OpenTelemetry traces. Needs the `tracing` extra, and is imported only when they are wanted.

A request's spans are made afterwards, from the times that it has recorded anyway.
"""

import asyncio
import logging
import os
import random
import socket
import threading
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from time import monotonic_ns, time_ns
from typing import Any

from msgspec import to_builtins
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from duolane.models.errors import BadInput
from duolane.server.telemetry.record import Record, fields_of

FLUSH_S = 3  # what a collector that is down may add to the time to stop
_PATH = "/v1/traces"

log = logging.getLogger(__name__)


class Tracing:
    """Exports spans. An argument of None defers to the OTEL_ variables."""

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

    def trace(self, records: Sequence[Record]) -> None:
        """Trace a sample of the records. The SDK's own sampling is too slow for small requests."""
        for record in records:
            if record.traceparent or random.random() < self._ratio:
                self._later(self._make_spans, record)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_S)

    def _make_spans(self, record: Record) -> None:
        parent, epoch_ns = Context(), time_ns() - monotonic_ns()
        if header := record.traceparent:
            parent = self._propagator.extract({"traceparent": header.decode("latin-1")})
        name, started_ns = f"infer {record.model}", epoch_ns + record.arrived_ns
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=started_ns)
        if not span.is_recording():
            return
        fields = fields_of(record)
        fields.pop("steps", None)  # which are spans of their own
        for step in to_builtins(record.steps or ()):
            inside, at_ns = trace.set_span_in_context(span), started_ns + _ns(step["started_ms"])
            child = self._tracer.start_span(f"step {step['name']}", inside, start_time=at_ns)
            child.set_attributes(_attributes(step))
            child.end(at_ns + _ns(step["total_ms"]))
        span.set_attributes(_attributes(fields))
        if error := record.error:
            span.set_attribute("error.type", error.code)
            if not isinstance(error, BadInput):  # by convention, the caller's span shows that one
                span.set_status(trace.StatusCode.ERROR, str(error))
        elif (run := record.run) and not record.steps:
            inside, at_ns = trace.set_span_in_context(span), record.arrived_ns
            for name, end_ns in (
                ("receive", record.received_ns),
                ("preprocess", record.ready_ns),
                ("queue", run.started_ns),
                ("run", run.ended_ns),
                ("postprocess", record.ended_ns),
            ):
                stage = self._tracer.start_span(name, inside, start_time=epoch_ns + at_ns)
                stage.end(epoch_ns + (at_ns := end_ns))
        elif record.generated:
            inside, at_ns = trace.set_span_in_context(span), started_ns
            for name, ms in record.generated.stages_ms.items():
                stage = self._tracer.start_span(name, inside, start_time=at_ns)
                stage.end(at_ns := at_ns + _ns(ms))
        span.end(epoch_ns + record.ended_ns)


def _attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {f"duolane.{key}": value for key, value in fields.items()}


def _ns(ms: float) -> int:
    return round(ms * 1e6)
