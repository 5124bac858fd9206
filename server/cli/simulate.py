"""`duolane simulate`: capacity planning on a virtual clock."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from duolane.models.errors import BadInput
from duolane.server.cli import load_options as options

NOTICE = "Simulated: the real scheduler on a virtual clock, with the profile's costs."


def simulate(
    profile: Annotated[Path, Argument(help="JSON with the lanes' costs: a model's description.")],
    rate: options.Rate = None,
    devices: Annotated[
        int | None,
        Option(min=1, max=64, help="Copies of the hardware. With --rate, default: as few as do."),
    ] = None,
    seconds: options.Seconds = 60,
    deadline: options.Deadlines = None,
    mode: options.PinnedMode = options.Mode.AUTO,
    trace: options.Trace = None,
    target: options.TargetPercent = 95,
    jitter: Annotated[float, Option(min=0, max=2, help="The spread of run times.")] = 0.1,
    overhead_ms: Annotated[
        float, Option(min=0, max=1e6, help="The host's time for a request, besides its run.")
    ] = 0,
    seed: options.Seed = 0,
    json: options.JsonFile = None,
) -> None:
    """Predict what share of a load is on time, or how many devices it needs. Runs no model."""
    # Imported here so that the other commands start fast.
    from rich.console import Console

    from duolane.server.loadgen import tables
    from duolane.server.loadgen.capacity import find_capacity
    from duolane.server.loadgen.mix import parse_mix, tight_and_relaxed
    from duolane.server.loadgen.simulation import MOST_DEVICES, Simulation, parse_profile
    from duolane.server.loadgen.trace import read_trace

    options.check_writable(json)
    try:
        lanes = parse_profile(profile.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {profile}: {error.strerror}.") from error
    mix = parse_mix(deadline or ()) or tight_and_relaxed(lanes.unit_ms)
    times = read_trace(trace) if trace else None
    pinned = options.LANES.get(mode)
    simulation = Simulation(lanes, mix, times, seconds, seed, pinned, jitter, overhead_ms)

    console = Console(stderr=json == options.STANDARD_OUTPUT, markup=False, highlight=False)
    console.print(NOTICE, f"Sending {tables.describe(mix)}.", sep="\n")
    result: dict[str, object]
    if rate is None:
        copies = devices or 1
        guess = 500 * copies / lanes.unit_ms
        capacity = find_capacity(lambda rate: simulation.report(rate, copies), guess, target / 100)
        console.print(tables.sweep_table(capacity.runs), f"Simulated. {tables.verdict(capacity)}")
        result = {"devices": copies, "capacity": capacity}
    elif devices:
        report = simulation.report(rate, devices)
        console.print(tables.run_table(report))
        result = {"devices": devices, "report": report}
    else:
        goal = f"{target:g}% of each class on time"
        needed, best = simulation.fewest_devices(rate, target / 100) or (None, None)
        if best:
            console.print(tables.run_table(best), f"Simulated devices needed for {goal}: {needed}")
        else:
            console.print(f"Simulated: even {MOST_DEVICES} devices do not keep {goal}.")
        result = {"devices": needed, "report": best}
    options.write_json({"simulated": True, **result}, json)
