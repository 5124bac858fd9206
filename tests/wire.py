"""Requests as bytes, for tests of clients that no library would be."""

import http.client
import json
import socket
import threading
from contextlib import contextmanager

import grpc
import psutil
import tritonclient.grpc.service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

ROW = b'{"inputs": [1, 1, 1]}'


def head(path, length, method="POST", extra=""):
    """Without a length, the body is to come in chunks."""
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"{method} {path} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n{extra}\r\n".encode()


def connected(server, first=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(first)
    return connection


def reply(connection):
    """Its status, and its JSON."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def infer_message(name, tensor, **parameters):
    message = pb.ModelInferRequest(model_name=name, raw_input_contents=[tensor.tobytes()])
    message.inputs.add(name="x", datatype="FP32", shape=tensor.shape)
    for key, value in parameters.items():
        setattr(
            message.parameters[key], "string_param" if type(value) is str else "int64_param", value
        )
    return message


@contextmanager
def grpc_stub(server, authority=None, address=None):
    """With TLS, if the PEM certificate of an `authority` is given."""
    address = address or server.grpc_address
    # Each has a connection of its own.
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if authority:
        trust = grpc.ssl_channel_credentials(authority)
        channel = grpc.secure_channel(address, trust, options)
    else:
        channel = grpc.insecure_channel(address, options)
    with channel:
        yield GRPCInferenceServiceStub(channel)


def reader_of(server):
    """The process that reads large bodies."""
    children = psutil.Process(server.process.pid).children()
    return next(child for child in children if "body_process" in " ".join(child.cmdline()))


@contextmanager
def growing_less_than(server, mib):
    """Fails if the server's own process is ever that much larger than at first."""
    process, ended = psutil.Process(server.process.pid), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not ended.wait(0.005):
            sizes.append(process.memory_info().rss)

    (watching := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        ended.set()
        watching.join()
    assert (max(sizes) - sizes[0]) >> 20 < mib
