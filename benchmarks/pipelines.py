"""UltraFace and then ResNet-18 on each face: as a pipeline, and driven by a client. Needs wrk."""

import asyncio
import base64
import io
import random
import statistics
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import httpx
import numpy as np
import orjson
from PIL import Image, ImageFilter

from benchmarks.figures import Figures, flags, in_turn
from benchmarks.servers import Server, duolane, send_model, upload
from benchmarks.small_requests import wrk
from benchmarks.workloads import mlp
from duolane.server.demo import PHOTO
from duolane.server.loadgen import wire
from duolane.server.loadgen.arrivals import poisson
from duolane.server.loadgen.client import ConnectionPool, run_loop
from duolane.server.loadgen.report import OK

EXAMPLES = Path(__file__).parents[1] / "examples"
MOST_FACES = 6
SIZE = (1280, 720)
FACE = (0.29, 0.08, 0.59, 0.42)  # in the astronaut's photo, as parts of its sides
PROMISED = 0.95
SEARCH_STEPS = 5

Json = dict[str, Any]
# Sends a photo that is due at some time. Gives the answer, or None for a refusal or a failure.
Way = Callable[[ConnectionPool, Server, bytes, float | None], Awaitable["Named | None"]]


@dataclass(frozen=True)
class Named:
    classes: list[int]  # of each face
    device_ms: float  # its part of the runs that it was in


@dataclass(frozen=True)
class Outcome:
    on_time: float
    goodput: float
    # Parts of the device's time: for photos that then got no answer, and for late answers.
    # The first also has the server's own timing runs, which it does only while it is quiet.
    failed: float
    late: float


def main() -> None:
    parser = flags("pipelines", __doc__, rounds=3, seconds=12)
    parser.add_argument(
        "--deadline", type=float, default=5, help="in mean times of the pipeline on an idle server"
    )
    parser.add_argument("--only", choices=("faces", "tiny"), help="one of the two parts")
    options = parser.parse_args()
    figures = Figures(options.json, "Load", "Way")
    if options.only != "faces":
        with (
            tempfile.TemporaryDirectory() as folder,
            duolane(Path(folder), "--tune-s", 0) as server,
        ):
            three_tiny_models(server, figures)
    if options.only != "tiny":
        with duolane(options.data_dir / "pipelines", "--tune-s", 0) as server:
            faces(server, figures, options.deadline, options.rounds, options.seconds)
    print(figures.markdown())


def three_tiny_models(server: Server, figures: Figures) -> None:
    steps, source = [], "request.x"
    for name, hidden in zip("abc", (32, 33, 34), strict=True):
        send_model(server, name, mlp((16, hidden, 16)).SerializeToString())
        steps.append({"name": name, "model": name, "inputs": {"x": source}})
        source = f"{name}.y"
    _put(server, "abc", steps)
    server.wait_until_idle()
    row = chained = np.linspace(-1, 1, 16, dtype=np.float32)[np.newaxis].tolist()
    for name in "abc":
        chained = _call(server, f"{name}/predict", json={"inputs": chained})["outputs"]["y"]
    piped = _call(server, "abc/predict", json={"inputs": row})["outputs"]["y"]
    np.testing.assert_allclose(piped, chained, atol=1e-5)

    tensor = {"name": "x", "shape": [1, 16], "datatype": "FP32", "data": row[0]}
    for round_ in range(5):
        for load, terms in (("no deadline", {}), ("deadline", {"deadline_ms": 1000})):
            body = orjson.dumps({"inputs": [tensor], "parameters": terms})
            p50_ms = {
                name: wrk(server, body, 1, 1, f"{wire.model_path(name)}/infer")["p50_us"] / 1000
                for name in in_turn(("a", "abc"), round_)
            }
            figures.add(
                (f"1 connection, {load}", "three tiny models"),
                {"p50, ms": p50_ms["abc"], "p50 / one model's": p50_ms["abc"] / p50_ms["a"]},
            )


def faces(server: Server, figures: Figures, deadline: float, rounds: int, seconds: float) -> None:
    upload(server, "ultraface", config=orjson.loads((EXAMPLES / "ultraface.json").read_bytes()))
    upload(server, "resnet18", config={"image": "imagenet", "labels": list(map(str, range(1000)))})
    steps = [
        {"name": "find", "model": "ultraface"},
        {"name": "name", "model": "resnet18", "each": "find.detections"},
    ]
    _put(server, "faces", steps)
    server.wait_until_idle()
    photos = [_photo(count) for count in range(MOST_FACES + 1)]
    _check(server, photos)
    alone_s = 1 / run_loop(_closed_loop(server, photos, connections=1))
    capacity = run_loop(_closed_loop(server, photos, connections=4))
    deadline_s = deadline * alone_s

    def play(way: Way, rate: float, seed: int) -> Outcome:
        server.wait_until_idle()
        return run_loop(_open_loop(server, way, photos, rate, deadline_s, seconds, seed))

    low, high = 0.0, capacity
    for step in range(SEARCH_STEPS):
        rate = (low + high) / 2
        holds = play(by_client, rate, 100 + step).on_time >= PROMISED
        low, high = (rate, high) if holds else (low, rate)
    limit = low or high
    figures.note(
        f"A photo takes {1000 * alone_s:.0f} ms on an idle server, and the deadline is "
        f"{1000 * deadline_s:.0f} ms. The pipeline's capacity is {capacity:.1f} photos/s. L, the "
        f"highest rate at which the client kept {PROMISED:.0%} on time, is "
        f"{f'{limit:.1f}' if low else f'under {limit:.1f}'} photos/s."
    )
    loads = {"L": limit, "1.5 L": 1.5 * limit, "2 x capacity": 2 * capacity}
    ways: dict[str, Way] = {"client": by_client, "pipeline": by_pipeline}
    for round_ in range(rounds):
        for load, rate in loads.items():
            for name in in_turn(ways, round_):
                outcome = play(ways[name], rate, round_)
                figures.add(
                    (load, name),
                    {
                        "on time, %": 100 * outcome.on_time,
                        "on-time photos/s": outcome.goodput,
                        "device time of failures, %": 100 * outcome.failed,
                        "of late answers, %": 100 * outcome.late,
                    },
                )


async def by_pipeline(
    pool: ConnectionPool, server: Server, photo: bytes, due_s: float | None
) -> Named | None:
    if not (answer := await _predict(pool, server, "faces", photo, due_s)):
        return None
    device_ms = sum(step["device_ms"] for step in answer["served"]["steps"])
    return Named(_best(answer["results"][0]["detections"]), device_ms)


async def by_client(
    pool: ConnectionPool, server: Server, photo: bytes, due_s: float | None
) -> Named | None:
    """Each of its two requests may take all the time that is left. The crops go in one, as JPEG."""
    if not (found := await _predict(pool, server, "ultraface", photo, due_s)):
        return None
    if not (boxes := [each["box"] for each in found["results"][0]["detections"]]):
        return Named([], _device_ms(found, 1))
    body = await asyncio.to_thread(_crops, photo, boxes, "JPEG")
    if not (named := await _predict(pool, server, "resnet18", body, due_s)):
        return None
    return Named(_best(named["results"]), _device_ms(found, 1) + _device_ms(named, len(boxes)))


async def _predict(
    pool: ConnectionPool, server: Server, model: str, body: bytes, due_s: float | None
) -> Json | None:
    left_ms = 0 if due_s is None else max(0.001, 1000 * (due_s - perf_counter()))
    path = f"/models/{model}/predict?deadline_ms={left_ms:.3f}"
    answer = await pool.ask(wire.post(server.address, path, body))
    return orjson.loads(answer.body) if answer.status == OK else None


async def _open_loop(
    server: Server,
    way: Way,
    photos: Sequence[bytes],
    rate: float,
    deadline_s: float,
    seconds: float,
    seed: int,
) -> Outcome:
    """Time counts from each photo's planned arrival, and a refusal is a miss."""

    async def send(photo: bytes, due_s: float) -> None:
        if named := await way(pool, server, photo, due_s):
            (on_time if perf_counter() <= due_s else late).append(named.device_ms / 1000)

    on_time: list[float] = []  # each answer's device time
    late: list[float] = []
    draw, busy_before_s, tasks = random.Random(seed), _busy_s(server), []
    async with ConnectionPool(server.address, 32) as pool:
        started_s = perf_counter()
        for at_s in poisson(rate, seconds, seed=seed):
            await asyncio.sleep(started_s + at_s - perf_counter())
            tasks.append(
                asyncio.create_task(send(draw.choice(photos), started_s + at_s + deadline_s))
            )
        await asyncio.gather(*tasks)
    busy_s = _busy_s(server) - busy_before_s
    failed = 1 - (sum(on_time) + sum(late)) / busy_s
    return Outcome(len(on_time) / len(tasks), len(on_time) / seconds, failed, sum(late) / busy_s)


async def _closed_loop(server: Server, photos: Sequence[bytes], connections: int) -> float:
    """Photos a second, as the median of three passes in which each photo is sent equally often."""

    async def caller(first: int) -> None:
        for photo in in_turn(photos, first):
            assert await by_pipeline(pool, server, photo, None)

    rates = []
    async with ConnectionPool(server.address, connections) as pool:
        for _ in range(3):
            started_s = perf_counter()
            await asyncio.gather(*map(caller, range(connections)))
            rates.append(connections * len(photos) / (perf_counter() - started_s))
    return statistics.median(rates)


def _check(server: Server, photos: Sequence[bytes]) -> None:
    """Every face is found, and is named as a client's lossless crop of it is."""
    for count, photo in enumerate(photos):
        detections = _call(server, "faces/predict", content=photo)["results"][0]["detections"]
        assert len(detections) == count, f"{len(detections)} faces were found, and not {count}."
        if detections:
            crops = _crops(photo, [each["box"] for each in detections], "PNG")
            expected = _call(server, "resnet18/predict", content=crops)["results"]
            assert _best(detections) == _best(expected)


def _photo(count: int) -> bytes:
    """So many copies of one face, on a blurred background."""
    astronaut = Image.open(EXAMPLES / "astronaut.jpg")
    face = astronaut.crop(tuple(np.multiply(FACE, 2 * astronaut.size))).resize((260, 300))
    photo = Image.open(PHOTO).resize(SIZE).filter(ImageFilter.GaussianBlur(40))
    for place in range(count):
        photo.paste(face, (90 + 420 * (place % 3), 30 + 360 * (place // 3)))
    return _saved(photo, "JPEG")


def _crops(photo: bytes, boxes: Sequence[Sequence[float]], kind: str) -> bytes:
    image = Image.open(io.BytesIO(photo))
    files = (_saved(image.crop(tuple(box)), kind) for box in boxes)
    return orjson.dumps({"images": [base64.b64encode(file).decode() for file in files]})


def _saved(image: Image.Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind, quality=90)
    return file.getvalue()


def _best(results: Sequence[Json]) -> list[int]:
    return [each["classes"][0]["index"] for each in results]


def _device_ms(answer: Json, rows: int) -> float:
    return answer["served"]["run_ms"] * rows / answer["served"]["batch_size"]


def _busy_s(server: Server) -> float:
    lines = httpx.get(f"http://{server.address}/metrics", trust_env=False).text.splitlines()
    return sum(float(each.split()[-1]) for each in lines if each.startswith("duolane_device_busy"))


def _put(server: Server, name: str, steps: Sequence[Json]) -> None:
    _call(server, name, json={"pipeline": {"steps": steps}})


def _call(server: Server, path: str, **body: Any) -> Json:
    url = f"http://{server.address}/models/{path}"
    return httpx.post(url, **body, timeout=60, trust_env=False).raise_for_status().json()


if __name__ == "__main__":
    main()
