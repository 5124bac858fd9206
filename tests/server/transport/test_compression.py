import gzip
import zlib

import pytest

from tests.live import assert_error

BODY = b'{"inputs": {"x": [[1, 2, 3]]}}'
LIMIT = 8 << 20  # the shared server's


@pytest.fixture(params=["/models/{}/predict", "/v1/models/{}:predict"])
def send(request, server, double):
    def send(body, encoding):
        headers = {"Content-Encoding": encoding}
        return server.post(request.param.format(double), content=body, headers=headers)

    return send


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("identity", BODY),
        ("deflate", zlib.compress(BODY)),
        ("GZIP", gzip.compress(BODY)),
        ("gzip", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
    ],
    ids=["identity", "deflate", "gzip", "two members"],
)
def test_a_compressed_body_gives_what_a_plain_one_does(send, encoding, body):
    assert send(body, encoding).json()["outputs"] in ({"y": [[2, 4, 6]]}, [[2, 4, 6]])


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_the_limit_holds_after_expanding_and_damage_is_named(send, encoding, pack):
    assert send(pack(BODY.ljust(LIMIT), 1), encoding).status_code == 200
    too_long = send(pack(BODY.ljust(LIMIT + 1), 1), encoding)
    assert_error(too_long, 413, "too_large", "expands past 8 MiB", "--max-body-mib")
    for damaged in (BODY, pack(BODY)[:-5], pack(BODY) + b"more"):
        assert_error(send(damaged, encoding), 400, "bad_input", encoding)


def test_an_unknown_encoding_is_named(send):
    assert_error(send(BODY, "br"), 400, "bad_input", "'br'", "gzip")


@pytest.mark.parametrize(
    ("accepted", "used"), [("gzip", "gzip"), ("deflate", "deflate"), ("gzip, deflate", None)]
)
def test_an_answer_is_compressed_only_when_one_encoding_is_chosen(server, double, accepted, used):
    headers = {"Accept-Encoding": accepted}
    response = server.post(f"/models/{double}/predict", content=BODY, headers=headers)
    assert response.headers.get("content-encoding") == used
    assert response.json()["outputs"] == {"y": [[2, 4, 6]]}
