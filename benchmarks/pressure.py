"""Deadline pressure beside the deadlines kept, on the mixed workload: for choosing a target."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.figures import Figures, flags, on_time
from benchmarks.mixed import CONTENDERS, OURS, Run
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane_serving
from duolane.server.telemetry.pressure import WINDOW_NS


def main() -> None:
    parser = flags("pressure", __doc__, rounds=1, seconds=WINDOW_NS / 1e9 + 1)
    loads = (0.35, 0.75, 1.5)
    parser.add_argument("--loads", nargs="+", type=float, default=loads, help="rates times T")
    options = parser.parse_args()

    reference = Reference("resnet18")
    figures = Figures(options.json, "Load")
    with duolane_serving(reference.model, options.data_dir) as server:
        for seed in range(options.rounds):
            for load in options.loads:
                run = Run(reference, reference.unit_ms(), load, options.seconds, seed)
                _pressure(server)  # the next reading counts from this one
                report = run.on(server, CONTENDERS[OURS])
                figures.add((load,), {"pressure": _pressure(server)} | on_time(report))
    print(figures.markdown())


def _pressure(server: Server) -> float:
    text = httpx.get(f"http://{server.address}/metrics", trust_env=False).text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return families["duolane_deadline_pressure"].samples[0].value


if __name__ == "__main__":
    main()
