"""What only gRPC has: call deadlines, cancelling, streams and typed contents."""

import queue
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from duolane.server.protocols.oip.grpc.schema import SERVICE
from tests.live import DUOLANE, NO_OPENCL, eventually
from tests.onnx_models import model
from tests.protocols import EVERY_TYPE, triton_client, triton_inputs

ROW = np.array([[1, 2, 3]], np.float32)
INPUTS = triton_inputs(triton, {"x": ROW})
THROUGHPUT = {"mode": "throughput"}


@pytest.fixture
def client(server):
    with triton_client(triton, server) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


@contextmanager
def lane_stuck(server, name):
    with ThreadPoolExecutor(1) as pool, server.throughput_lane_held():
        pool.submit(server.answer, name, {"x": ROW}, **THROUGHPUT)
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        yield


def wait_until_waiting(server, count):
    eventually(lambda: server.metric("duolane_waiting_requests") == count)


def test_our_fields_have_tritons_numbers_and_types():
    def compare(ours, theirs):
        for field in ours.fields:
            match = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (match.number, match.is_repeated)
            assert field.type == match.type or field.name in ("fp32_contents", "fp64_contents")
            if field.message_type:
                compare(field.message_type, match.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert match.enum_type.values_by_name[value.name].number == value.number

    assert len(SERVICE.methods) == 12
    for method in SERVICE.methods:
        theirs = service_pb2.DESCRIPTOR.services_by_name[SERVICE.name].methods_by_name[method.name]
        compare(method.input_type, theirs.input_type)
        compare(method.output_type, theirs.output_type)


def test_the_calls_deadline_is_the_requests_and_the_smallest_wins(client, double):
    def deadline_ms(**options):
        answer = client.infer(double, INPUTS, **options).get_response()
        return answer.parameters["deadline_ms"].double_param

    assert deadline_ms() == 0
    assert 50_000 < deadline_ms(client_timeout=60) < 61_000  # gRPC rounds it up
    assert 50_000 < deadline_ms(client_timeout=60, timeout=600_000_000) < 61_000
    assert deadline_ms(client_timeout=60, parameters={"deadline_ms": 9000}) == 9000
    assert deadline_ms(client_timeout=60, headers={"x-deadline-ms": "8000"}) == 8000


def test_a_call_that_is_cancelled_or_runs_out_of_time_frees_its_place(server, client, double):
    batches = server.metric("duolane_batches_total")
    with lane_stuck(server, double):
        call = client.async_infer(double, INPUTS, lambda result, error: None, parameters=THROUGHPUT)
        wait_until_waiting(server, 1)
        call.cancel()
        wait_until_waiting(server, 0)
        patient = THROUGHPUT | {"on_miss": "run"}
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer(double, INPUTS, client_timeout=0.3, parameters=patient)
        wait_until_waiting(server, 0)
    assert server.metric("duolane_batches_total") == batches + 1


def test_a_stream_answers_in_order_and_outlives_an_error(client, double):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(result or error))
    for i in range(200):
        inputs = triton_inputs(triton, {"x": i * ROW})
        mode = ("latency", "throughput")[i % 2]
        name = "nobody" if i == 7 else double
        client.async_stream_infer(name, inputs, request_id=str(i), parameters={"mode": mode})
    client.stop_stream()
    for i in range(200):
        answer = answers.get_nowait()
        if i == 7:
            assert "'nobody'" in answer.message()
        else:
            assert answer.get_response().id == str(i)
            np.testing.assert_array_equal(answer.as_numpy("y"), 2 * i * ROW)


def test_a_cancelled_stream_frees_its_places(server, client, double):
    with lane_stuck(server, double):
        client.start_stream(lambda result, error: None)
        for _ in range(3):
            client.async_stream_infer(double, INPUTS, parameters=THROUGHPUT)
        wait_until_waiting(server, 3)
        client.stop_stream(cancel_requests=True)
        wait_until_waiting(server, 0)


def test_typed_contents_of_every_type_that_has_them(server, stub):
    fields = {
        **dict.fromkeys(("int8", "int16", "int32"), "int"),
        **dict.fromkeys(("uint8", "uint16", "uint32"), "uint"),
        **{"int64": "int64", "uint64": "uint64", "bool": "bool"},
        **{"float": "fp32", "double": "fp64", "string": "bytes"},
    }
    sides = [", ".join(f"{kind}[2, 2] {side}_{kind}" for kind in fields) for side in "xy"]
    body = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in fields)
    server.upload("typed", model(f"({sides[0]}) => ({sides[1]}) {{ {body} }}"), NO_OPENCL)
    request = service_pb2.ModelInferRequest(model_name="typed")
    for kind, field in fields.items():
        values = [v.encode() if kind == "string" else v for v in EVERY_TYPE[kind].ravel().tolist()]
        datatype = triton.np_to_triton_dtype(EVERY_TYPE[kind].dtype)
        contents = {f"{field}_contents": values}
        request.inputs.add(name=f"x_{kind}", datatype=datatype, shape=[2, 2], contents=contents)
    result = triton.InferResult(stub.ModelInfer(request))
    for tensor, (kind, field) in zip(request.inputs, fields.items(), strict=True):
        sent = list(getattr(tensor.contents, f"{field}_contents"))
        assert result.as_numpy(f"y_{kind}").ravel().tolist() == sent

    request.inputs[0].contents.int_contents[1] = 128
    with pytest.raises(grpc.RpcError, match="128, which is not a valid INT8"):
        stub.ModelInfer(request)


@pytest.mark.parametrize(
    ("contents", "raw", "mention"),
    [
        ({"int_contents": [1, 2, 3]}, [], "go in fp32_contents"),
        ({"fp32_contents": [1, 2]}, [], "2 values"),
        ({"fp32_contents": [1, 2, 3]}, [bytes(12)], "not both"),
        ({}, [bytes(12), bytes(12)], "1 inputs and 2"),
        ({}, [bytes(11)], "11 bytes"),
    ],
)
def test_bad_contents_name_their_cause(stub, double, contents, raw, mention):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3], "contents": contents}
    request = service_pb2.ModelInferRequest(model_name=double, inputs=[x], raw_input_contents=raw)
    with pytest.raises(grpc.RpcError, match=mention) as refusal:
        stub.ModelInfer(request)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_refusal_carries_its_code_and_figures(stub, double):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3], "contents": {"fp32_contents": [1, 2, 3]}}
    request = service_pb2.ModelInferRequest(model_name=double, inputs=[x])
    with pytest.raises(grpc.RpcError) as refusal:
        stub.ModelInfer(request, metadata=[("x-deadline-ms", "0.001")])
    trailers = dict(refusal.value.trailing_metadata())
    assert trailers["code"] == "deadline_too_tight" and float(trailers["fastest-ms"]) > 0.001


def test_bytes_that_are_no_message_are_bad_input(channel):
    with pytest.raises(grpc.RpcError, match="not a valid protobuf") as refusal:
        channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer")(b"\xff\xff\xff")
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_port_in_use_stops_the_start_with_its_cause(server, tmp_path):
    flags = ["--port", "0", "--grpc-port", server.grpc_address.rpartition(":")[2]]
    command = [DUOLANE, "serve", *flags, "--data-dir", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert "already in use" in ended.stderr and "--grpc-port" in ended.stderr
