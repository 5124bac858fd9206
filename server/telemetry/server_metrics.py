"""Connects the metrics, the request log and the traces to the parts that they report on."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.metadata import version
from itertools import product
from typing import TYPE_CHECKING, get_args

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from duolane.models.errors import SetupError
from duolane.server.config import Settings
from duolane.server.deployments.versions.index import State
from duolane.server.execution.dispatcher import Batch
from duolane.server.execution.workers.faults import Cause
from duolane.server.protocols.dependencies import Context
from duolane.server.scheduling.messages import Mode
from duolane.server.telemetry.metrics import counters

if TYPE_CHECKING:
    from duolane.server.telemetry.tracing import Tracing

_RELEASE = version("duolane")
_DEATHS = list(product(get_args(Mode), get_args(Cause)))
_OTEL_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

log = logging.getLogger(__name__)


@contextmanager
def monitoring(context: Context) -> Iterator[None]:
    metrics, reporter = context.metrics, context.reporter
    metrics.sources += [partial(source, context) for source in (_health, _faults, _memory)]
    metrics.sources.append(ProcessCollector(registry=None).collect)
    metrics.models = lambda: context.lifecycle.models
    busy_ns = metrics.busy_ns
    busy_ns.update({(worker.device, worker.mode): 0 for worker in context.stations.workers})

    def count_run(batch: Batch) -> None:
        worker = batch.target.worker
        busy_ns[worker.device, worker.mode] += batch.ended_ns - batch.started_ns - batch.paused_ns

    context.dispatcher.watchers.append(count_run)
    reporter.logs_all = context.settings.log_requests
    if tracing := _tracing(context.settings):
        reporter.tracer = tracing
        with closing(tracing):
            yield
    else:
        yield


def _tracing(settings: Settings) -> "Tracing | None":
    if not (settings.otlp_endpoint or any(map(os.environ.get, _OTEL_ENDPOINTS))):
        return None
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if "none" in exporters or (
        exporters and "otlp" not in exporters and not settings.otlp_endpoint
    ):
        log.info("No traces are sent: OTEL_TRACES_EXPORTER does not name otlp.")
        return None
    try:
        from duolane.server.telemetry.tracing import Tracing
    except ImportError as error:
        advice = "Traces need the `tracing` extra: in a clone, pip install '.[tracing]'."
        if settings.otlp_endpoint:
            raise SetupError(f"--otlp-endpoint is set. {advice}") from error
        # A cluster may give the variable to every pod, whether it can use it or not.
        log.warning("OTEL_EXPORTER_OTLP_ENDPOINT is ignored. %s", advice)
        return None
    log.info("Sending traces over OTLP/HTTP.")  # the address may hold a password
    return Tracing(settings.otlp_endpoint, settings.trace_ratio)


def _health(context: Context) -> Iterator[Metric]:
    yield InfoMetricFamily("duolane_build", "The release.", {"version": _RELEASE})
    yield GaugeMetricFamily("duolane_ready", "As /v2/health/ready says.", context.is_ready)
    models = context.lifecycle.models.values()
    states = Counter(served.state for versions in models for served in versions.values())
    family = GaugeMetricFamily("duolane_versions", "Versions of models.", labels=("state",))
    for state in get_args(State):
        family.add_metric((state,), states[state])
    yield family
    # Without a bucket there is nothing to lose touch with, so one alert rule suits every server.
    reachable = context.registry.outage is None
    yield GaugeMetricFamily("duolane_store_reachable", "0 while the bucket is down.", reachable)


def _faults(context: Context) -> Iterator[Metric]:
    supervisor = context.supervisor
    deaths = (((mode, cause), supervisor.deaths[mode, cause]) for mode, cause in _DEATHS)
    yield counters("duolane_worker_deaths", "Workers replaced.", ("mode", "cause"), deaths)
    yield CounterMetricFamily(
        "duolane_retries", "Requests run again after a worker's death.", context.recovery.retries
    )
    yield CounterMetricFamily(
        "duolane_versions_set_aside",
        "Models that failed on a known-good input.",
        supervisor.set_aside,
    )
    yield CounterMetricFamily(
        "duolane_quarantined_requests",
        "Sent to the quarantine worker.",
        context.quarantine.requests,
    )
    yield CounterMetricFamily(
        "duolane_model_reviews", "Models timed again on a quiet machine.", context.upkeep.reviews
    )


def _memory(context: Context) -> Iterator[Metric]:
    residency = context.residency
    yield GaugeMetricFamily(
        "duolane_model_memory_bytes", "Held by loaded versions.", residency.held_bytes
    )
    yield GaugeMetricFamily(
        "duolane_model_memory_budget_bytes", "What they may hold.", residency.budget_bytes
    )
    yield CounterMetricFamily(
        "duolane_model_evictions",
        "Versions that left memory, for the budget or when idle.",
        residency.evictions,
    )
    yield CounterMetricFamily(
        "duolane_model_wakes",
        "Versions loaded again after an eviction or a death.",
        residency.wakes,
    )
