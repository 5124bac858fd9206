"""Pipelines for tests, and two small models that find coloured squares and name their colour."""

import numpy as np
from PIL import Image

from tests.live import NO_OPENCL
from tests.onnx_models import model
from tests.pictures import saved

# Each quarter of the picture is a box, whose score is its brightest channel.
FINDER = model(
    """(float[N, 3, 2, 2] x) => (float[N, 4, 4] boxes, float[N, 4, 1] scores) {
        brightest = ReduceMax<axes = [1]>(x)
        scores = Reshape(brightest, column)
        nothing = Mul(scores, zero)
        boxes = Add(nothing, quarters)
    }""",
    column=[-1, 4, 1],
    zero=np.float32(0),
    quarters=np.float32([[0, 0, 1, 1], [1, 0, 2, 1], [0, 1, 1, 2], [1, 1, 2, 2]]) / 2,
)
FINDS = {"image": {"resample": "nearest"}, "detect": {}, "labels": ["square"], **NO_OPENCL}

COLOURS = model(
    "(float[N, 3, 8, 8] x) => (float[N, 3] y) { y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"
)
NAMES = {"image": {}, "labels": ["red", "green", "blue"], **NO_OPENCL}
RED, GREEN, BLUE, BLACK = (250, 0, 0), (0, 230, 0), (0, 0, 210), (0, 0, 0)


def squares(*colours, size=(120, 80)):
    """A picture whose quarters have these colours, and are otherwise black."""
    pixels = np.uint8([*colours, *[BLACK] * (4 - len(colours))]).reshape(2, 2, 3)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def photo(*colours):
    return saved(squares(*colours))


def step(name, model, version=None, each=None, **inputs):
    keys = {"version": version, "each": each and f"{each}.detections", "inputs": inputs}
    return {"name": name, "model": model} | {key: value for key, value in keys.items() if value}


def chain(*models):
    """Steps s0, s1 and so on, over models from `x` to `y`."""
    sources = ["request.x", *(f"s{i}.y" for i in range(len(models)))]
    return [step(f"s{i}", name, x=sources[i]) for i, name in enumerate(models)]


def put(server, name, steps, outputs=None, config=None, **options):
    pipeline = {"steps": steps} | ({"outputs": outputs} if outputs else {})
    return server.put(f"/models/{name}", json={"pipeline": pipeline, **(config or {})}, **options)


def made(server, name, steps, outputs=None, config=None, **options):
    response = put(server, name, steps, outputs, config, **options)
    assert response.status_code in (200, 201), response.text
    return response.json()


def namer(server):
    """Uploads a pipeline that finds squares and names them, and gives its name."""
    server.upload("squares", FINDER, FINDS)
    server.upload("colours", COLOURS, NAMES)
    steps = [step("find", "squares"), step("name", "colours", each="find")]
    return made(server, "named-squares", steps)["name"]
