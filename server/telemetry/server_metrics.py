"""The metrics that are not about requests: the server's health, its faults and its memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import product
from operator import attrgetter
from typing import get_args

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily as Count
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import InfoMetricFamily, Metric

from duolane.models.registry.registry import Registry
from duolane.server.deployments.faults.quarantine import Quarantine
from duolane.server.deployments.faults.recovery import Recovery
from duolane.server.deployments.faults.supervisor import Supervisor
from duolane.server.deployments.maintenance import Maintenance
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import Status
from duolane.server.execution.workers.faults import Cause
from duolane.server.scheduling.messages import Mode
from duolane.server.telemetry.metrics import counters
from duolane.server.telemetry.readiness import Readiness

_RELEASE = version("duolane")


@dataclass(frozen=True, slots=True)
class ServerMetrics:
    readiness: Readiness
    index: VersionIndex
    registry: Registry
    supervisor: Supervisor
    recovery: Recovery
    quarantine: Quarantine
    maintenance: Maintenance
    residency: Residency
    process: ProcessCollector = field(default_factory=lambda: ProcessCollector(registry=None))

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("duolane_build", "The release.", {"version": _RELEASE})
        yield Gauge("duolane_ready", "As /v2/health/ready says.", self.readiness.is_ready)
        models = self.index.models.values()
        statuses = Counter(entry.status for versions in models for entry in versions.values())
        family = Gauge("duolane_versions", "Versions of models.", labels=("state",))
        for status in get_args(Status):
            family.add_metric((status,), statuses[status])
        yield family
        # Without a bucket this is always 1, so that one alert rule suits every server.
        is_reachable = self.registry.outage is None
        yield Gauge("duolane_store_reachable", "0 while the bucket is down.", is_reachable)

        supervisor, residency = self.supervisor, self.residency
        deaths = ((key, supervisor.deaths[key]) for key in product(get_args(Mode), get_args(Cause)))
        yield counters("duolane_worker_deaths", "Workers replaced.", ("mode", "cause"), deaths)
        for name, about, count in (
            ("retries", "Requests run again after a worker's death.", self.recovery.retries),
            ("versions_set_aside", "Models that failed on a good input.", supervisor.set_aside),
            ("quarantined_requests", "Sent to the quarantine worker.", self.quarantine.requests),
            ("model_reviews", "Models timed again on a quiet machine.", self.maintenance.reviews),
            ("model_evictions", "Versions evicted, for memory or when idle.", residency.evictions),
            ("model_wakes", "Versions loaded again after an eviction or a death.", residency.wakes),
            ("gpu_exhaustions", "Times that a GPU was found full.", residency.gpu_exhaustions),
        ):
            yield Count(f"duolane_{name}", about, count)
        yield Gauge("duolane_model_memory_bytes", "Held by loaded versions.", residency.held_bytes)
        yield Gauge("duolane_model_memory_budget_bytes", "Its limit.", residency.budget_bytes)
        yield from self._generators()
        yield from self._shards()
        budgets, gpus = residency.device_budgets, residency.gpu_budgets
        for kind, devices in (("gpu", [*gpus]), ("device", [d for d in budgets if d not in gpus])):
            for name, about, measure in (
                ("bytes", "Held there by loaded versions.", residency.held_on),
                ("budget_bytes", "Its limit.", budgets.__getitem__),
            ):
                family = Gauge(f"duolane_{kind}_memory_{name}", about, labels=(kind,))
                for device in devices:
                    family.add_metric((device,), measure(device))
                yield family
        yield from self.process.collect()

    def _shards(self) -> Iterator[Metric]:
        times_ns = {
            (name, str(number)): [model.sharded_ns for model in entry.deployment.models]
            for name, versions in self.index.models.items()
            for number, entry in versions.items()
            if entry.deployment and entry.deployment.config.shards > 1
        }
        for column, name, about in (
            (0, "sharded_run", "Time of a sharded version's runs and steps."),
            (1, "all_reduce", "The part of that spent in all-reduce, or waiting for a rank."),
        ):
            seconds = ((key, sum(ns[column] for ns in all) / 1e9) for key, all in times_ns.items())
            yield counters(f"duolane_{name}_seconds", about, ("model", "version"), seconds)

    def _generators(self) -> Iterator[Metric]:
        by_name = {
            name: {
                generator
                for entry in versions.values()
                if entry.deployment
                for deployment in entry.deployment.with_variants
                if deployment.own_model
                for generator in deployment.model.generators
            }
            for name, versions in self.index.models.items()
        }
        for name, about, count in (
            ("generations", "Generations under way.", attrgetter("streams")),
            ("kv_cache_tokens", "The size of the KV caches.", attrgetter("cache_tokens")),
            ("kv_cache_held_tokens", "Held by generations.", attrgetter("held_tokens")),
        ):
            family = Gauge(f"duolane_{name}", about, labels=("model",))
            for model, generators in by_name.items():
                if generators:
                    family.add_metric((model,), sum(map(count, generators)))
            yield family
