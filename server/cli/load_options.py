"""What `duolane bench` and `duolane simulate` both take, and how both write their results."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from duolane.models.errors import BadInput

STANDARD_OUTPUT = Path("-")


class Mode(StrEnum):
    AUTO = "auto"
    LATENCY = "latency"
    THROUGHPUT = "throughput"


LANES: dict[Mode, Literal["latency", "throughput"]] = {
    Mode.LATENCY: "latency",
    Mode.THROUGHPUT: "throughput",
}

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
PinnedMode = Annotated[Mode, Option(help="Pins every request to a lane.")]
Trace = Annotated[Path | None, Option(help="Arrival times to replay, rescaled. Default: Poisson.")]
TargetPercent = Annotated[
    float, Option(min=1, max=100, help="The percentage of each class that must be on time.")
]
Seed = Annotated[int, Option(help="For the arrivals and their classes.")]
JsonFile = Annotated[Path | None, Option(help="Writes the report here; - is stdout.")]


def check_writable(path: Path | None) -> None:
    """Before the test, so that minutes of results are not lost to a typing error."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise BadInput(f"Cannot write {path}: name a file in a folder that exists.")


def write_json(result: object, path: Path | None) -> None:
    import orjson

    text = orjson.dumps(result, option=orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS).decode()
    if path == STANDARD_OUTPUT:
        print(text)
    elif path:
        path.write_text(text + "\n")
