"""How a version's variants, and the jobs that make them, are described to callers."""

from collections.abc import Mapping

from duolane.models.quantize.report import Report
from duolane.server.admin.description import VariantDescription, VariantProgress, describe_lanes
from duolane.server.deployments.versions.index import ServedVersion
from duolane.server.deployments.versions.variants import Attempt
from duolane.server.execution.pool import Stations


def describe_variants(
    served: ServedVersion, attempts: Mapping[str, Attempt], stations: Stations
) -> dict[str, VariantDescription]:
    precisions = sorted({*served.variants, *attempts})
    return {each: _describe(served, each, attempts.get(each), stations) for each in precisions}


def _describe(
    served: ServedVersion, precision: str, attempt: Attempt | None, stations: Stations
) -> VariantDescription:
    warm = served.deployment.variants.get(precision) if served.deployment else None
    described = VariantDescription(
        name=served.version.name,
        version=served.version.number,
        precision=precision,
        state="loading" if served.deployment and not (warm or served.is_dormant) else served.state,
        serves=warm is not None or (served.is_dormant and precision in served.variants),
        used_by_auto=warm is not None and warm.suits_auto,
        lanes=describe_lanes(warm, stations) if warm else None,
    )
    if stored := served.variants.get(precision):
        described.sha256, described.report = stored.file, Report.model_validate(stored.report)
        described.warnings = described.report.warnings
        described.used_by_auto |= served.is_dormant and described.report.suits_auto
    failure = attempt.failure if attempt else served.variant_failures.get(precision)
    if failure:
        described.state, described.reason = "failed", str(failure)
    elif attempt:
        described.state = "loading" if attempt.is_loading else "quantizing"
        described.progress = VariantProgress.model_validate(attempt.progress, from_attributes=True)
    return described
