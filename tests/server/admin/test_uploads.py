import json

from tests.live import NO_OPENCL, assert_error, eventually
from tests.onnx_models import scale


def start(server, name, model, config=NO_OPENCL, **params):
    """Where to follow the upload."""
    data = model if isinstance(model, bytes) else model.SerializeToString()
    files = {"model": data, "config": json.dumps(config).encode()}
    response = server.post(f"/models/{name}/uploads", files=files, params=params)
    assert (response.status_code, response.json()["state"]) == (202, "loading")
    return response.headers["location"]


def ended(server, path):
    eventually(lambda: server.get(path).json()["state"] != "loading")
    return server.get(path).json()


def listed(server, name):
    return [each for each in server.get("/models").json()["uploads"] if each["name"] == name]


def test_failed_uploads_leave_nothing_and_use_no_number(server):
    before = server.stored_files()
    bad = start(server, "patient", b"not a model")
    unfit = start(server, "patient", scale(31), {"labels": ["one"]})
    failures = [ended(server, path) for path in (bad, unfit)]
    assert [(each["state"], each["code"], each["version"]) for each in failures] == [
        ("failed", "bad_model", None),
        ("failed", "bad_config", None),
    ]
    assert "1 labels" in failures[1]["reason"] and listed(server, "patient") == failures
    assert server.stored_files() == before
    assert_error(server.get("/models/patient"), 404, "not_found")

    good = start(server, "patient", scale(31), activate=False)
    assert [ended(server, good)[key] for key in ("state", "version", "is_new")] == [
        "ready",
        1,
        True,
    ]
    assert server.get("/models/patient").json()["staged"]
    again = ended(server, start(server, "patient", scale(31)))
    assert (again["version"], again["is_new"]) == (1, False)

    assert_error(server.post(f"{good}/cancel"), 409, "conflict", "version 1")
    for path in (bad, unfit, good):
        assert server.delete(path).status_code == 200
    assert listed(server, "patient") == [again]
    assert server.answer("patient", {"x": [[1, 1, 1]]})["outputs"]["y"] == [[31] * 3]


def test_an_upload_shows_its_step_and_a_cancelled_one_leaves_nothing(server):
    before = server.stored_files()
    with server.throughput_lane_held():
        path, queued = (start(server, "regretted", scale(n)) for n in (32, 33))
        eventually(lambda: server.get(path).json()["progress"] == "warming the throughput lane")
        assert_error(server.delete(path), 409, "conflict", "still loading")
        assert_error(server.get(path.replace("regretted", "other")), 404, "not_found")
        assert server.post(f"{queued}/cancel").json()["state"] == "cancelled"
        assert server.post(f"{path}/cancel").json()["state"] == "cancelled"
    assert server.stored_files() == before
    assert_error(server.get("/models/regretted"), 404, "not_found")
    assert server.upload("regretted", scale(32), NO_OPENCL)["version"] == 1


def test_only_so_many_uploads_load_at_once(server):
    with server.throughput_lane_held():
        paths = [start(server, "crowd", scale(100 + number)) for number in range(16)]
        refusal = server.post("/models/crowd/uploads", content=scale(99).SerializeToString())
        for path in reversed(paths[1:]):
            server.post(f"{path}/cancel").raise_for_status()
    assert_error(refusal, 429, "overloaded", "16 uploads")
    assert ended(server, paths[0])["state"] == "ready"
    for path in paths:
        server.delete(path)
