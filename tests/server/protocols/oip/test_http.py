import json

import numpy as np
import pytest
import tritonclient.http as triton

from duolane.models.errors import BadInput
from duolane.models.spec import ModelSpec, TensorSpec
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.protocols.oip import body as v2
from tests.live import assert_error

ROWS = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
INPUT = {"name": "x", "datatype": "FP32", "shape": [2, 3]}
LIMITS = BodyLimits(1000, 1000, 10, 1000)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_tritons_client_infers(client, double, binary_in, binary_out):
    x = triton.InferInput("x", [2, 3], "FP32").set_data_from_numpy(ROWS, binary_in)
    y = triton.InferRequestedOutput("y", binary_out)
    result = client.infer(double, [x], outputs=[y], request_id="7", parameters={"mode": "latency"})
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * ROWS)
    assert ("data" not in result.get_output("y")) == binary_out
    response = result.get_response()
    assert (response["id"], response["parameters"]["mode"]) == ("7", "latency")


def test_a_body_may_be_one_raw_tensor(server, double):
    headers = {"Inference-Header-Content-Length": "0"}
    response = server.post(f"/v2/models/{double}/infer", content=ROWS.tobytes(), headers=headers)
    assert response.content.endswith((2 * ROWS).tobytes())


@pytest.mark.parametrize(
    ("datatype", "declared", "body", "expected"),
    [
        ("FP32", (-1, -1), np.float32([1, 2, 3]).tobytes(), [[1, 2, 3]]),
        ("INT8", (-1, 2, -1), bytes(range(4)), [[[0, 1], [2, 3]]]),
        ("BYTES", (1,), "naïve".encode(), ["naïve"]),
        ("BYTES", (-1, 1), b"\x01\0\0\0a", [["\x01\0\0\0a"]]),
        ("BYTES", (-1,), b"", [""]),
        ("BYTES", (2,), b"ab", "is one string"),
        ("BYTES", (1,), b"\xff", "not UTF-8"),
        ("FP32", (-1, -1, -1), bytes(8), "several variable axes"),
    ],
)
def test_a_raw_body_gets_the_shape_that_triton_gives_it(datatype, declared, body, expected):
    spec = ModelSpec((TensorSpec("x", datatype, declared),), (), 1, "fp32", (), False)
    if isinstance(expected, str):
        with pytest.raises(BadInput, match=expected):
            v2.read_binary(0, spec, body, LIMITS)
    else:
        assert v2.read_binary(0, spec, body, LIMITS)[1]["x"].tolist() == expected


@pytest.mark.parametrize(
    ("change", "binary", "mention"),
    [
        ({"name": "z"}, b"", "'z'"),
        ({"datatype": "INT32"}, b"", "INT32"),
        ({"shape": "wide"}, b"", "shape"),
        ({}, b"", "neither"),
        ({"data": [1, 2]}, b"", "2 values"),
        ({"data": [0] * 6, "shape": [-1, 3]}, b"", "[-1, 3]"),
        ({"data": [0] * 6, "shape": [3, 2]}, b"", "[3, 2]"),
        ({"parameters": {"binary_data_size": 24}}, bytes(20), "only 20"),
        ({"parameters": {"binary_data_size": 24}}, bytes(28), "4 bytes follow"),
        ({"parameters": {"binary_data_size": 23}}, bytes(23), "23 bytes"),
        ({"parameters": {"shared_memory_region": "r"}}, b"", "shared_memory_region"),
    ],
)
def test_a_bad_request_names_its_cause(server, double, change, binary, mention):
    header = json.dumps({"inputs": [INPUT | change]}).encode()
    response = server.post(
        f"/v2/models/{double}/infer",
        content=header + binary,
        headers={"Inference-Header-Content-Length": str(len(header))},
    )
    assert_error(response, 400, "bad_input", mention)
