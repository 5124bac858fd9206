"""`duolane bench` and `duolane simulate`: open-loop load, on a server or on a virtual clock."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from duolane.models.errors import BadInput
from duolane.server.cli.remote import LOCAL, CaFile, Key, Remote, Url
from duolane.server.loadgen.arrivals import Lengths

STANDARD_OUTPUT = Path("-")
NOTICE = "Simulated: the real scheduler on a virtual clock, with the profile's costs."

# Under this, the network and the client's timers matter as much as the model does.
_SHORTEST_UNIT_MS = 5.0

Rate = Annotated[
    float | None, Option(help="Requests/s. Without it, the SLA capacity is searched for.")
]
Seconds = Annotated[float, Option(help="The length of each run.")]
Deadlines = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=MS:SHARE",
        help="A class of requests, as in 60 or tight=60:25. Repeat it for a mix. "
        "Default: 25% at 3 times the model's own time, and 75% at 40 times.",
    ),
]
PinnedMode = Annotated[
    Literal["auto", "latency", "throughput"], Option(help="Pins every request to a lane.")
]
Trace = Annotated[Path | None, Option(help="Arrival times to replay, rescaled. Default: Poisson.")]
TargetPercent = Annotated[
    float, Option(min=1, max=100, help="The percentage of each class that must be on time.")
]
Seed = Annotated[int, Option(help="For the arrivals and their classes.")]
JsonFile = Annotated[Path | None, Option(help="Writes the report here; - is stdout.")]
FirstTokenMs = Annotated[
    float | None,
    Option(min=0, max=1e9, help="For a language model. Default: 5 times the longest prompt's."),
]
PerTokenMs = Annotated[
    float | None,
    Option(min=0, max=1e9, help="For a language model. Default: 8 times a step's time."),
]
PromptTokens = Annotated[str, Option(help="For a language model: a count, or a range.")]
AnswerTokens = Annotated[str, Option(help="Likewise. A trace's own lengths replace both.")]
LengthScale = Annotated[float, Option(min=0, max=1000, help="Multiplies a trace's lengths.")]

_PROMPTS, _ANSWERS = "32-256", "16-64"


def bench(
    model: Annotated[str, Argument(help="A name, or NAME/versions/V.")],
    url: Url = LOCAL,
    key: Key = None,
    ca_file: CaFile = None,
    rate: Rate = None,
    seconds: Seconds = 10,
    deadline: Deadlines = None,
    mode: PinnedMode = "auto",
    on_miss: Annotated[
        Literal["reject", "run"], Option(help="For requests that would be late.")
    ] = "reject",
    trace: Trace = None,
    first_token_ms: FirstTokenMs = None,
    per_token_ms: PerTokenMs = None,
    prompt_tokens: PromptTokens = _PROMPTS,
    answer_tokens: AnswerTokens = _ANSWERS,
    length_scale: LengthScale = 1,
    shape: Annotated[
        list[str] | None,
        Option(help="For variable inputs: 1x128, mixed as in 1x8-64, or NAME=1x128."),
    ] = None,
    input_file: Annotated[
        list[Path] | None,
        Option("--input", help="A .npy, .npz or JSON file to send. Repeat it for a mix."),
    ] = None,
    target: TargetPercent = 95,
    seed: Seed = 0,
    json: JsonFile = None,
    plot: Annotated[Path | None, Option(help="Draws a .png, .svg or .pdf here.")] = None,
) -> None:
    """Put a model under open-loop load, and see how many answers come on time."""
    from rich.console import Console

    from duolane.server.loadgen import report as reports
    from duolane.server.loadgen import wire
    from duolane.server.loadgen.arrivals import RequestClass, parse_mix, tight_and_relaxed
    from duolane.server.loadgen.bench import Encode, LoadTest
    from duolane.server.loadgen.client import draw_requests, input_specs, solo_ms
    from duolane.server.loadgen.generations import completions, generation_costs
    from duolane.server.loadgen.inputs import make_inputs, read_inputs
    from duolane.server.loadgen.trace import read_trace

    if shape and input_file:
        raise BadInput("Give --shape or --input, not both: a file has its own shapes.")
    _check_writable(json)
    _check_writable(plot)
    if plot:
        from duolane.server.loadgen import plot as plots

        plots.check_format(plot)
    remote = Remote(url, key, ca_file)
    address = wire.Address.parse(remote.url, remote.key, remote.trust())
    mix = parse_mix(deadline or ())
    times = read_trace(trace) if trace else None

    specs, fields = input_specs(address, model), {"mode": mode, "on_miss": on_miss}
    lengths: list[Lengths] = []
    encode: Encode
    if not (shape or input_file) and (costs := generation_costs(address, model)):
        lengths = costs.fit(_lengths(trace, length_scale, prompt_tokens, answer_tokens, seed))
        mix, unit_ms = (
            costs.promise(mix, lengths, first_token_ms, per_token_ms),
            costs.alone_ms(lengths),
        )
        name = model.replace("/versions/", ":")
        encode = partial(completions, address, name, costs.vocabulary, fields)
    else:
        _refuse_promises(first_token_ms, per_token_ms)
        samples = [read_inputs(specs, path) for path in input_file or ()]
        samples = samples or make_inputs(specs, shape or ())

        def requests(request_class: RequestClass) -> list[wire.EncodedRequest]:
            parameters = {**wire.sla(request_class), **fields}
            return [wire.infer(address, model, sample, parameters) for sample in samples]

        unit_ms = solo_ms(address, requests(RequestClass("solo", deadline_ms=None)))
        mix = mix or tight_and_relaxed(max(unit_ms, _SHORTEST_UNIT_MS))
        encode = partial(draw_requests, {each: requests(each) for each in mix})

    progress = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console = Console(stderr=json == STANDARD_OUTPUT, markup=False, highlight=False)
    progress.print(
        f"Alone, {model} answers in {unit_ms:.1f} ms. Sending {reports.describe_mix(mix)}."
    )
    test = LoadTest(address, mix, encode, times, seconds, seed, progress, lengths)

    if rate is None:
        capacity = reports.find_capacity(test.report, guess=500 / unit_ms, target=target / 100)
        console.print(reports.sweep_table(capacity.runs))
        console.print(reports.run_table(capacity.held or capacity.runs[0]))
        console.print(reports.verdict(capacity))
        _write_json(capacity, json)
        if plot:
            plots.plot_capacity(capacity, model, plot)
    else:
        report, results = test.run(rate)
        console.print(reports.run_table(report))
        _write_json(report, json)
        if plot:
            plots.plot_run(results, mix, f"{model} at {rate:g} requests/s", plot)


def simulate(
    profile: Annotated[Path, Argument(help="JSON with the lanes' costs: a model's description.")],
    rate: Rate = None,
    devices: Annotated[
        int | None,
        Option(min=1, max=64, help="Copies of the hardware. With --rate, default: as few as do."),
    ] = None,
    seconds: Seconds = 60,
    deadline: Deadlines = None,
    mode: PinnedMode = "auto",
    trace: Trace = None,
    first_token_ms: FirstTokenMs = None,
    per_token_ms: PerTokenMs = None,
    prompt_tokens: PromptTokens = _PROMPTS,
    answer_tokens: AnswerTokens = _ANSWERS,
    length_scale: LengthScale = 1,
    target: TargetPercent = 95,
    jitter: Annotated[float, Option(min=0, max=2, help="The spread of run times.")] = 0.1,
    overhead_ms: Annotated[
        float, Option(min=0, max=1e6, help="The host's time for a request, besides its run.")
    ] = 0,
    seed: Seed = 0,
    json: JsonFile = None,
) -> None:
    """Predict what share of a load is on time, or how many devices it needs. Runs no model."""
    from rich.console import Console

    from duolane.server.loadgen import report as reports
    from duolane.server.loadgen.arrivals import parse_mix, tight_and_relaxed
    from duolane.server.loadgen.generations import GenerationCosts
    from duolane.server.loadgen.simulation import MOST_DEVICES, Simulation, parse_profile
    from duolane.server.loadgen.trace import read_trace

    _check_writable(json)
    try:
        costs = parse_profile(profile.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {profile}: {error.strerror}.") from error
    mix = parse_mix(deadline or ())
    lengths: list[Lengths] = []
    if isinstance(costs, GenerationCosts):
        lengths = costs.fit(_lengths(trace, length_scale, prompt_tokens, answer_tokens, seed))
        mix, unit_ms = (
            costs.promise(mix, lengths, first_token_ms, per_token_ms),
            costs.alone_ms(lengths),
        )
    else:
        _refuse_promises(first_token_ms, per_token_ms)
        mix, unit_ms = mix or tight_and_relaxed(costs.unit_ms), costs.unit_ms
    times = read_trace(trace) if trace else None
    pinned = None if mode == "auto" else mode
    simulation = Simulation(costs, mix, times, seconds, seed, pinned, jitter, overhead_ms, lengths)

    console = Console(stderr=json == STANDARD_OUTPUT, markup=False, highlight=False)
    console.print(NOTICE, f"Sending {reports.describe_mix(mix)}.", sep="\n")
    result: dict[str, object]
    if rate is None:
        copies = devices or 1
        guess = 500 * copies / unit_ms
        capacity = reports.find_capacity(
            lambda rate: simulation.report(rate, copies), guess, target / 100
        )
        console.print(reports.sweep_table(capacity.runs), f"Simulated. {reports.verdict(capacity)}")
        result = {"devices": copies, "capacity": capacity}
    elif devices:
        report = simulation.report(rate, devices)
        console.print(reports.run_table(report))
        result = {"devices": devices, "report": report}
    else:
        goal = f"{target:g}% of each class on time"
        needed, best = simulation.fewest_devices(rate, target / 100) or (None, None)
        if best:
            console.print(reports.run_table(best), f"Simulated devices needed for {goal}: {needed}")
        else:
            console.print(f"Simulated: even {MOST_DEVICES} devices do not keep {goal}.")
        result = {"devices": needed, "report": best}
    _write_json({"simulated": True, **result}, json)


def _lengths(
    trace: Path | None, scale: float, prompts: str, answers: str, seed: int
) -> list[Lengths]:
    from duolane.server.loadgen.generations import draw_lengths
    from duolane.server.loadgen.trace import read_lengths

    return (read_lengths(trace, scale) if trace else []) or draw_lengths(prompts, answers, seed)


def _refuse_promises(*promises_ms: float | None) -> None:
    if any(promises_ms):
        raise BadInput("--first-token-ms and --per-token-ms are for a model that generates text.")


def _check_writable(path: Path | None) -> None:
    """Called before the test, so that minutes of results are not lost to a typing error."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise BadInput(f"Cannot write {path}: name a file in a folder that exists.")


def _write_json(result: object, path: Path | None) -> None:
    import orjson

    text = orjson.dumps(result, option=orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS).decode()
    if path == STANDARD_OUTPUT:
        print(text)
    elif path:
        path.write_text(text + "\n")
